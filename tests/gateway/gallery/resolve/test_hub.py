import asyncio
import json

import pytest

from gateway.catalog import Catalog
from gateway.gallery import Gallery
from gateway.gallery.resolve import hub
from tests.support.checkpoints import write_checkpoint


@pytest.mark.parametrize("prefix", ["", "hf.co/", "hf://", "huggingface://", "https://huggingface.co/"])
def test_every_spelling_of_a_repository(prefix):
    assert hub.parse(f"{prefix}Org/M-GGUF:Q4_K_M@v1") == hub.Reference("Org/M-GGUF", "q4_k_m", "v1")
    assert hub.parse(f"{prefix}Org/M-GGUF/m.gguf") is None


def test_a_gguf_is_pulled_with_its_projector(yard, host, gguf):
    files = {"m.Q4_K_M.gguf": gguf, "m.Q8_0.gguf": b"8", "mmproj-F32.gguf": b"32", "mmproj-F16.gguf": b"16"}
    host.put_repository("org/M-GGUF", files)
    assert yard.install("org/M-GGUF:Q4_K_M") == "m-q4_k_m"
    assert Catalog(yard.settings).find("m-q4_k_m").weights.read_bytes() == gguf
    assert (yard.models / yard.config("m-q4_k_m")["mmproj"]).read_bytes() == b"16"
    yard.install("org/M-GGUF", name="mine", quantize="Q8_0")
    assert (yard.models / "mine.gguf").read_bytes() == b"8"
    assert "Choose one of Q4_K_M, Q8_0" in str(yard.refusal("org/M-GGUF:Q2_K"))


def test_split_files_are_found_across_pages(yard, host):
    parts = {f"Q4_K_M/m-Q4_K_M-0000{number}-of-00003.gguf": bytes([number]) for number in (1, 2, 3)}
    tree = host.put_repository("org/m", parts)
    first = "/api/models/org/m/tree/main"
    host.put(first, json.dumps([{"type": "directory", "path": "Q4_K_M", "oid": "0"}, *tree[:2]]))
    assert "lacks Q4_K_M/m-Q4_K_M-00003" in str(yard.refusal("org/m"))
    host.headers[first]["link"] = f'<{host.put("/page2", json.dumps(tree[2:]))}>; rel="next"'
    yard.install("org/m")
    assert [path.read_bytes() for path in Catalog(yard.settings).find("m").files] == list(parts.values())


def test_a_mirror_with_only_the_older_listing(yard, host, gguf):
    host.put("/api/models/org/m", json.dumps({"id": "org/m", "siblings": [{"rfilename": "m.gguf"}]}))
    host.put("/org/m/resolve/main/m.gguf", gguf)
    assert yard.install("org/m") == "m"


def test_the_hubs_hash_is_checked(yard, host):
    host.put_repository("org/m", {"m.gguf": b"old"})
    host.put("/org/m/resolve/main/m.gguf", b"new")
    assert "SHA-256" in str(yard.refusal("org/m"))


def test_the_token_goes_to_the_hub_alone(yard, host, other_host, gguf, monkeypatch):
    host.token = "hf_right"
    host.put_repository("org/m", {"m.gguf": gguf})
    host.redirects["/org/m/resolve/main/m.gguf"] = other_host.put("/blob", gguf)
    assert "HF_TOKEN" in str(yard.refusal("org/m"))
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    yard.install("org/m")
    assert [headers["authorization"] for headers in other_host.gets("/blob")] == [None]


def test_the_users_own_file_of_that_name_is_spared(yard, host, gguf):
    host.put_repository("org/m", {"m.gguf": gguf})
    (yard.models / "m.gguf").write_bytes(b"mine")
    assert "--force" in str(yard.refusal("org/m")) and (yard.models / "m.gguf").read_bytes() == b"mine"
    yard.install("org/m", force=True)
    assert (yard.models / "m.gguf").read_bytes() == gguf


def put_checkpoint(host, folder, repository, name, **changes):
    files = {path.name: path.read_bytes() for path in write_checkpoint(folder, name, **changes).iterdir()}
    host.put_repository(repository, files | {"pytorch_model.bin": b"pickle"})


@pytest.mark.slow
def test_safetensors_are_converted_once_for_each_quantisation(yard, host, tmp_path):
    put_checkpoint(host, tmp_path / "source", "org/Tiny", "llama3")
    yard.install("org/Tiny")
    assert yard.files() == ["tiny.gguf", "tiny.yaml"]
    assert not host.gets("/org/Tiny/resolve/main/pytorch_model.bin")
    assert Catalog(yard.settings).find("tiny").facts.architecture == "llama"
    f16_bytes = (yard.models / "tiny.gguf").stat().st_size
    yard.install("org/Tiny")
    assert not any(report.phase in ("downloading", "converting") for report in yard.reports)
    yard.install("org/Tiny", quantize="Q8_0")
    assert (yard.models / "tiny.gguf").stat().st_size < f16_bytes


def test_what_cannot_be_converted_is_refused_before_its_weights_come(yard, host, tmp_path):
    put_checkpoint(host, tmp_path / "source", "org/odd", "gpt2", model_type="t5")
    assert "'t5'" in str(yard.refusal("org/odd"))
    assert "Choose one of f32" in str(yard.refusal("org/odd", quantize="q9"))
    assert not host.gets("/org/odd/resolve/main/model.safetensors")


def test_a_config_may_name_a_sentence_transformer(yard, host, tmp_path):
    put_checkpoint(host, tmp_path / "source", "sentence-transformers/tiny", "bert")
    (yard.models / "e.yaml").write_text("backend: sentencetransformers\nparameters: {model: tiny}")
    catalog = Catalog(yard.settings)
    for _ in range(2):
        host.requests.clear()
        asyncio.run(Gallery(yard.settings, catalog).ensure(catalog.find("e")))
    assert catalog.find("e").facts.architecture == "bert" and not host.requests
