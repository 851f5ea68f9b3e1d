"""`pull ollama://`, from a registry on loopback."""

import pytest

from gateway.catalog import Catalog
from gateway.gallery.ollama import names
from gateway.gallery.resolve.ollama_registry import repository_url
from gateway.net.url_policy import CLIENT
from tests.support.file_host import sha256
from tests.support.ollama_store import CHATML, LIST, Layers, publish
from tests.support.tiny_models import write_tiny_projector


@pytest.mark.parametrize(
    ("text", "short", "url"),
    [
        ("gemma:2b", "gemma:2b", "https://registry.ollama.ai/v2/library/gemma"),
        ("ollama.com/library/gemma:latest", "gemma", "https://registry.ollama.ai/v2/library/gemma"),
        ("me/mine", "me/mine", "https://registry.ollama.ai/v2/me/mine"),
        (
            "127.0.0.1.example:5/library/a:b",
            "127.0.0.1.example:5/library/a:b",
            "https://127.0.0.1.example:5/v2/library/a",
        ),
    ],
)
def test_names(text, short, url):
    assert (str(name := names.parse(text)), repository_url(name)) == (short, url)


@pytest.mark.parametrize("text", ["", "a/../b", "a/b/c/d", "a:b:c", "a?x=1", "user@host/a/b", ".hidden"])
def test_text_that_is_no_name(text):
    assert names.parse(text) is None


def test_pull_brings_every_layer_and_tags_share_them(yard, other_host, gguf, tmp_path):
    layers, projector = Layers(), write_tiny_projector(tmp_path / "projector").read_bytes()
    texts = {"template": CHATML, "system": "Be brief.", "params": {"top_k": 3}}
    build = layers.manifest(model=gguf, projector=projector, **texts)
    listed = layers.manifest_list(ggml=layers.manifest(model=b"other"), llamacpp=build)
    yard.install(publish(other_host, layers, "library/tiny", "1b", listed), name="one")
    assert LIST in other_host.gets("/v2/library/tiny/manifests/1b")[0]["accept"]
    model = Catalog(yard.settings).find("one")
    assert [path.read_bytes() for path in model.files] == [gguf, projector] and not model.warnings
    assert (model.spec.prompt.jinja.source, model.defaults[0].system_prompt) == (CHATML, "Be brief.")
    assert model.sampling.top_k == 3

    stem = yard.install(publish(other_host, layers, "library/tiny", "latest", build))
    assert Catalog(yard.settings).find(stem).name == (name := f"{other_host.address}/library/tiny")
    assert len(other_host.gets(f"/cdn/sha256:{sha256(gguf)}")) == 1
    assert yard.delete("one") == ["one.yaml"] and len(yard.delete(name)) == 3


def test_refusals_leave_nothing(yard, other_host, gguf):
    def reference(tag, **layers):
        return publish(other_host, made := Layers(), "library/tiny", tag, made.manifest(**layers))

    good = reference("good", model=gguf, system="Hi")
    assert yard.refusal(good, CLIENT).code == "forbidden" and not other_host.requests
    assert yard.refusal(good.replace("good", "absent")).code == "model_not_found"
    assert "write ollama://llama3.2:3b" in yard.refusal("llama3.2:3b").remedy
    assert "names no model" in yard.refusal("ollama://a b").cause
    assert "cloud model" in yard.refusal(reference("cloud")).cause
    assert (
        "only Ollama's" in yard.refusal(reference("own", model=gguf, config={"model_family": "gptoss"})).cause
    )
    assert not other_host.gets(f"/cdn/sha256:{sha256(gguf)}")
    for data in (gguf, b"Hi"):
        other_host.put(f"/cdn/sha256:{sha256(data)}", data[::-1])
        assert "SHA-256" in yard.refusal(good).cause
    assert yard.files() == []
