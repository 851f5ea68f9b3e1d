"""Finding models in the three stores, and importing them."""

import json
import os

import pytest

from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.gallery.imports import listing
from tests.support.headers import write_header
from tests.support.ollama_store import CHATML, OllamaStore
from tests.support.tiny_models import write_tiny_lora, write_tiny_projector

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.fixture
def projector(tmp_path):
    return write_tiny_projector(tmp_path / "projector").read_bytes()


def snapshot_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_ollama_model_brings_all_its_layers_and_rm_leaves_the_store(machine, yard, gguf, projector, tmp_path):
    parameters = {"stop": ["<|im_end|>"], "num_ctx": 512, "temperature": 0.25, "num_predict": -1, "tfz": 1}
    adapter = write_tiny_lora(tmp_path / "lora").read_bytes()
    layers = {
        "template": CHATML,
        "system": "Be brief.",
        "params": parameters,
        "messages": [],
        "license": "MIT",
    }
    machine.ollama.put("me/tiny:1b", model=gguf, projector=projector, adapter=adapter, **layers)
    before = snapshot_of(machine.home)

    model = machine.take("ME/tiny:1b")
    assert (model.name, model.path.name) == ("me/tiny:1b", "me__tiny-1b.yaml")
    assert [path.readlink() for path in model.files] == list(
        map(machine.ollama.blob, (gguf, projector, adapter))
    )
    assert (model.spec.prompt.jinja.source, model.spec.prompt.jinja.is_ollama) == (CHATML, True)
    assert (model.defaults[0].system_prompt, model.spec.llama.context_size) == ("Be brief.", 512)
    assert (model.sampling.temperature, model.sampling.stop) == (0.25, ["<|im_end|>"])
    assert not model.sampling.HasField("max_tokens") and "vision" in model.abilities and not model.warnings
    assert "tfz is ignored" in yard.said("warning") and "messages are ignored" in yard.said("warning")
    assert [each.name for each in Catalog(yard.settings).models()] == ["me/tiny:1b"]
    assert machine.listed()["ollama@me/tiny:1b"]["imported"]

    yard.delete("me/tiny:1b")
    assert os.listdir(yard.models) == [".llamayard"] and snapshot_of(machine.home) == before
    assert not machine.listed()["ollama@me/tiny:1b"]["imported"]


def test_manifest_list_gives_the_build_for_llama_cpp(machine, gguf):
    store = machine.ollama
    builds = {"mlx": store.manifest(tensor=b"t"), "ggml": store.manifest(model=b"old")}
    both = store.manifest_list(**builds, llamacpp=store.manifest(model=gguf))
    store.save("manifests-v2/ollama.com/library/tiny/latest", both)
    store.put("tiny", model=b"old")
    assert list(machine.listed()) == ["ollama@tiny"]
    assert machine.take("tiny:latest").weights.readlink() == store.blob(gguf)


def test_template_in_the_weights_is_used_where_ollama_would(machine, yard, tmp_path):
    weights = write_header(tmp_path / "w", "llama", {"tokenizer.chat_template": "{{ tools }}"}).read_bytes()
    machine.ollama.put("bare", model=weights, template="{{ .Prompt }}")
    machine.ollama.put("coded", model=weights, template="{{ .Tools }}", config={"renderer": "qwen3.5"})
    machine.ollama.put("toolless", model=weights, template=CHATML)
    machine.ollama.put("broken", model=weights, template="{{ unheard .Tools }}")
    for name in ("bare", "coded", "toolless", "broken"):
        assert not machine.take(name).spec.prompt.jinja.source
    assert "unheard" in yard.said("warning")


def test_models_that_cannot_be_imported_say_why(machine, yard, gguf, tmp_path):
    store = machine.ollama
    merged = write_header(tmp_path / "m", "gemma3", tensors=("blk.0.attn_q.weight", "v.blk.0.attn_q.weight"))
    store.put("gone", model=gguf)
    store.blob(gguf).unlink()
    store.put("merged", model=merged.read_bytes())
    store.put("own", model=write_header(tmp_path / "o", "gptoss").read_bytes())
    store.put("cloud")
    store.save("manifests/registry.ollama.ai/library/cut/latest", '{"layers": [')
    escaping = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../x"}
    store.save("manifests/registry.ollama.ai/library/odd/latest", {"layers": [escaping]})
    reasons = {
        "gone": "lacks its file",
        "merged": "only Ollama's engine loads",
        "own": "'gptoss'",
        "cloud": "cloud model",
        "cut": "cannot be read",
        "odd": "cannot be read",
    }
    for name, reason in reasons.items():
        assert reason in machine.listed()[f"ollama@{name}"]["problem"]
        with pytest.raises(YardError, match=reason):
            machine.take(name)
    assert yard.files() == []


def test_source_that_goes_later_is_named_and_can_be_imported_again(machine, yard, gguf):
    machine.ollama.put("tiny", model=gguf)
    machine.take("tiny")
    machine.ollama.blob(gguf).unlink()
    (warning,) = Catalog(yard.settings).find("tiny").warnings
    assert f"a link to {machine.ollama.blob(gguf)}, which has gone" in warning
    machine.ollama.put("tiny", model=gguf + bytes(32))
    assert not machine.take("tiny").warnings


def test_lm_studio_and_the_hub_cache(machine, gguf, projector):
    machine.write(".lmstudio-home-pointer", f"{machine.home / 'moved'}\n")
    machine.write("moved/settings.json", json.dumps({"downloadsFolder": str(machine.home / "disk")}))
    for name, data in {"Eye-Q8_0": gguf, "Eye-Q4_K_M": gguf, "mmproj-Eye-F16": projector}.items():
        machine.write(f"disk/org/Eye-GGUF/{name}.gguf", data)
    for part in (1, 2):
        machine.write(f".lmstudio/models/org/Big/Q6_K/Big-Q6_K-0000{part}-of-00002.gguf", gguf)
    repository = ".cache/huggingface/hub/models--org--Eye-GGUF"
    machine.write(f"{repository}/refs/main", "new")
    for commit, tag in (("new", "Q8_0"), ("old", "Q8_0"), ("old", "F16")):
        blob = machine.write(f"{repository}/blobs/{commit}{tag}", gguf)
        (snapshot := machine.home / repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        (snapshot / f"Eye-{tag}.gguf").symlink_to(f"../../blobs/{blob.name}")

    assert {key: each["model"] for key, each in machine.listed().items()} == {
        "lmstudio@org/Eye-GGUF:Q4_K_M": "eye-q4_k_m",
        "lmstudio@org/Eye-GGUF:Q8_0": "eye-q8_0",
        "lmstudio@org/Big:Q6_K": "big-q6_k",
        "huggingface@org/Eye-GGUF:Q8_0": "eye-q8_0",
        "huggingface@org/Eye-GGUF:F16": "eye-f16",
    }
    assert "3 in LM Studio, 2 in the Hugging Face cache" in listing.hint()
    assert "vision" in machine.take("org/Eye-GGUF:q4_k_m").abilities
    parts = [path.name for path in machine.take("org/Big").files]
    assert parts == [f"big-q6_k.link-0000{part}-of-00002.gguf" for part in (1, 2)]
    with pytest.raises(YardError, match="names several models"):
        machine.take("org/Eye-GGUF:Q8_0")
    assert machine.take("huggingface@org/Eye-GGUF:Q8_0").weights.readlink().name == "newQ8_0"


def test_variables_move_the_stores(machine, gguf, monkeypatch):
    assert listing.hint() == ""
    machine.ollama.put("usual", model=gguf)
    OllamaStore(machine.home / "other").put("moved", model=gguf)
    machine.write("studio/a/b/b.gguf", gguf)
    monkeypatch.setenv("OLLAMA_MODELS", "~/other")
    monkeypatch.setenv("LMSTUDIO_MODELS", str(machine.home / "studio"))
    assert list(machine.listed()) == ["ollama@moved", "lmstudio@a/b:b.gguf"]


def test_import_replaces_nothing_of_the_users_unless_forced(machine, yard, gguf):
    machine.ollama.put("tiny", model=gguf)
    (yard.models / "loose.gguf").write_bytes(gguf)
    (mine := yard.models / "mine.yaml").write_text("parameters: {model: other.gguf}")
    for name, fault in {"loose": "is taken by", "mine": "another model", "../up": "cannot be"}.items():
        with pytest.raises(YardError, match=fault):
            machine.take("tiny", name=name)
    assert yard.files() == ["loose.gguf", "mine.yaml"]
    assert machine.take("tiny", name="mine", force=True).weights.is_symlink()
    mine.write_text(mine.read_text() + "context_size: 64\n")
    with pytest.raises(YardError, match="has been edited"):
        machine.take("tiny", name="mine")


def test_pull_over_an_import_replaces_the_link_and_not_its_target(machine, yard, entry, gguf):
    machine.ollama.put("tiny", model=gguf)
    machine.take("tiny")
    yard.stock(entry())
    yard.install("tiny")
    assert yard.files() == ["tiny.gguf", "tiny.yaml"] and machine.ollama.blob(gguf).read_bytes() == gguf
