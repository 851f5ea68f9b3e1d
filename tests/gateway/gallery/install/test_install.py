import codecs

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gateway import machine
from gateway.catalog import Catalog
from gateway.catalog.yaml import load_located
from gateway.gallery.install import texts
from gateway.gallery.resolve.plan import Artifacts, Plan
from gateway.net.url_policy import CLIENT, OPERATOR

DEFINITION = {
    "name": "base",
    "config_file": "name: ignored\ncontext_size: 1024\nstopwords: [a, b]\ntemplate:\n  chat: chat\n"
    "parameters:\n  model: model\n  top_k: 80\n  temperature: 0.2\n",
    "prompt_templates": [{"name": "chat", "content": "Say: {{.Input}}"}],
}


def test_the_config_is_the_definition_then_the_entry_then_the_request(yard, host, entry):
    host.put("/org/repo/v2/base.yaml", DEFINITION)
    yard.stock(entry(context_size=512, stopwords=["c"]) | {"url": "github:org/repo/base.yaml@v2"})
    name = yard.install({"id": "SHOP@Tiny", "name": "org/mine", "overrides": {"parameters": {"top_k": 3}}})
    assert name == "org__mine"
    assert yard.config(name) == {
        "name": name,
        "backend": "llama-cpp",
        "context_size": 512,
        "stopwords": ["c"],
        "template": {"chat": "chat"},
        "parameters": {"model": "tiny.gguf", "top_k": 3, "temperature": 0.2},
    }
    assert yard.files() == ["chat.tmpl", "org__mine.yaml", "tiny.gguf"]
    assert Catalog(yard.settings).find(name).spec.prompt.templates["chat"].source == "Say: {{.Input}}"


def test_the_compatibility_check_comes_before_the_download(yard, entry):
    yard.install(entry())
    phases = [report.phase for report in yard.reports]
    assert phases.index("checked") < phases.index("downloading") and phases[-1] == "done"
    assert all(words in yard.said("checked") for words in ("runs here", "to download", "of memory"))


def test_weights_larger_than_the_memory_get_a_warning(yard, entry, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(1000, 1000))
    monkeypatch.setattr(machine, "gpus", list)
    yard.install(entry())
    assert "does not run here" in yard.said("checked") and "has 1000 B of memory" in yard.said("warning")


@pytest.mark.parametrize(
    ("backend", "filename"),
    [
        ("vllm", "a.gguf"),
        ("/bin/sh", "a.gguf"),
        ("gpt4all-j", "j.bin"),
        ("stablediffusion", "assets/a.param"),
    ],
)
def test_an_entry_that_cannot_run_names_its_backend_and_fetches_nothing(yard, host, backend, filename):
    overrides = {"backend": backend, "parameters": {"model": filename}}
    error = yard.refusal({"name": "x", "overrides": overrides, "files": [host.listed(filename, b"x")]})
    assert repr(backend) in str(error) and "not supported" in str(error)
    assert not host.requests and not yard.files()


def test_the_backend_is_named_even_when_the_definition_is_gone(yard, host):
    yard.stock({"name": "x", "url": f"{host.url}/gone.yaml", "overrides": {"backend": "vllm"}})
    assert "'vllm' is not supported" in str(yard.refusal("x"))


def test_an_edited_config_is_kept_and_an_unedited_one_follows_the_entry(yard, host, entry):
    yard.stock(entry(context_size=256))
    yard.install("tiny")
    yard.stock(entry(context_size=512))
    yard.install("tiny")
    assert yard.config("tiny")["context_size"] == 512
    path = yard.models / "tiny.yaml"
    path.write_text(edited := path.read_text() + "# mine\n")
    for _ in range(2):
        yard.install("tiny")
        assert path.read_text() == edited and "tiny.yaml differs" in yard.said("warning")
    yard.install("tiny", force=True)
    assert "# mine" not in path.read_text() and len(host.gets("/tiny.gguf")) == 1


def test_new_weights_replace_the_old(yard, host, entry):
    yard.install(entry())
    yard.install(entry("newer") | {"name": "tiny"})
    assert yard.files() == ["newer.gguf", "tiny.yaml"]


def test_a_template_of_the_same_name_is_not_replaced(yard, host, entry):
    (yard.models / "chat.tmpl").write_text("Mine: {{.Input}}")
    request = entry() | {"url": host.put("/base.yaml", DEFINITION)}
    for _ in range(2):
        yard.install(request)
        assert yard.config("tiny")["template"] == {"chat": "tiny-chat"}
    yard.delete("tiny")
    assert yard.files() == ["chat.tmpl"] and (yard.models / "chat.tmpl").read_text() == "Mine: {{.Input}}"


@pytest.mark.parametrize("installed", [True, False])
def test_another_models_weights_are_not_replaced(yard, entry, gguf, installed):
    if installed:
        yard.install(entry())
    else:
        (yard.models / "tiny.gguf").write_bytes(gguf)
        (yard.models / "tiny.yaml").write_text("parameters: {model: tiny.gguf}")
    error = yard.refusal(entry(data=b"other") | {"name": "second"})
    assert error.code == "conflict" and "'tiny'" in str(error)
    assert (yard.models / "tiny.gguf").read_bytes() == gguf


def test_a_variant_is_installed_under_the_entrys_name(yard, entry):
    yard.stock(entry() | {"variants": [{"model": "big"}]}, entry("big"))
    assert "Choose one of big" in str(yard.refusal({"id": "tiny", "variant": "huge"}))
    yard.install({"id": "tiny", "variant": "big"})
    assert yard.files() == ["big.gguf", "tiny.yaml"]


def test_a_url_may_be_weights_or_a_plain_config(yard, host, gguf):
    assert yard.install(weights := host.put("/Some-Model.Q4_0.gguf", gguf)) == "some-model.q4_0"
    assert yard.install(host.put("/plain.yaml", {"parameters": {"model": weights}})) == "plain"
    assert Catalog(yard.settings).find("plain").weights.read_bytes() == gguf
    assert len(host.gets("/Some-Model.Q4_0.gguf")) == 1


def test_a_url_brings_its_companions(yard, host):
    for path in ("/m-00001-of-00002.gguf", "/m-00002-of-00002.gguf", "/voice.onnx", "/voice.onnx.json"):
        host.put(path, path)
    yard.install(f"{host.url}/m-00001-of-00002.gguf")
    yard.install(f"{host.url}/voice.onnx")
    assert set(yard.files()) == {"m.yaml", "voice.yaml", *(path[1:] for path in host.files)}


def test_a_local_gallery_may_name_files_beside_it(yard, tmp_path, gguf):
    (tmp_path / "w.gguf").write_bytes(gguf)
    (tmp_path / "base.yaml").write_text(yaml.safe_dump({"config_file": "parameters: {model: w.gguf}"}))
    files = [{"filename": "w.gguf", "uri": f"file://{tmp_path}/w.gguf"}]
    (tmp_path / "index.yaml").write_text(yaml.safe_dump([{"name": "w", "url": "base.yaml", "files": files}]))
    yard.set(galleries=({"name": "local", "url": f"file://{tmp_path}/index.yaml"},))
    yard.install("local@w")
    assert yard.files() == ["w.gguf", "w.yaml"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("overrides:", "Overrides:").replace("sha256:", "SHA256:").encode(),
        lambda text: text.replace("512", '"512"').encode(),
    ],
)
def test_an_index_reads_the_same_however_it_was_saved(yard, host, entry, saved):
    item = entry(context_size=512)
    item["files"][0]["sha256"] = item["files"][0]["sha256"].upper()
    yard.stock(item)
    host.put("/index.yaml", saved(host.files["/index.yaml"].decode().replace("name: tiny\n", "name: 3.10\n")))
    assert yard.install("3.10") == "3.10"
    assert yard.config("3.10")["context_size"] == 512 and "tiny.gguf" in yard.files()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("a: [", "d.yaml, line"),
        ("<html>Not found</html>", "not a model's definition"),
        ([{"name": "a"}], "GALLERIES"),
        ({"url": "d.yaml"}, "without end"),
        ({"files": [{"filename": "a.bin"}]}, "files: expected a list of items with filename and uri"),
        ({"files": [{"filename": "a.bin", "uri": "github:a/b/c", "sha256": "abc"}]}, "64 hex digits"),
        ({"files": [{"filename": "a.bin", "uri": "oci://example/image"}]}, "oci:// registries are not"),
        ({"config_file": "parameters: {model: 'ollama://gemma:2b'}"}, "ollama://"),
        ({"config_file": "context_size: many"}, "context_size"),
        ({"description": "empty"}, "neither a config nor a file"),
    ],
)
def test_a_wrong_definition_says_what_is_wrong(yard, host, content, fault):
    assert fault in str(yard.refusal(host.put("/d.yaml", content)))
    assert yard.files() == []


def test_an_unknown_name_gets_the_nearest(yard):
    error = yard.refusal("smolm2")
    assert error.code == "model_not_found" and "Did you mean 'smollm2'" in str(error)


def test_a_gallery_that_is_down_gives_way_to_its_mirror_or_its_copy(yard, host, other_host, entry):
    mirror = other_host.put("/index.yaml", [entry("a"), entry("b")])
    yard.set(galleries=({"name": "shop", "url": f"{host.url}/gone.yaml", "mirrors": [mirror]},))
    yard.install("a")
    other_host.close()
    assert yard.install("b") == "b"


PIECES = [*"a1.-:#'\"\\{[&*|> \t\n\r\x00\x1b\x85\u2028\ufeffé😀", "no", "null", "<<", "1e-5", "3.10"]
SCALARS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@given(st.dictionaries(SCALARS, SCALARS | st.lists(SCALARS, max_size=2), min_size=1, max_size=3))
def test_text_in_a_config_is_written_as_it_is(tmp_path_factory, config):
    prepared = texts.prepare(
        Plan("m", config, Artifacts()), tmp_path_factory.getbasetemp(), None, force=False
    )
    assert load_located(prepared.to_write["m.yaml"], "m.yaml") == config


def test_a_misplaced_key_is_reported(yard, entry):
    yard.install(entry() | {"context_size": 512, "license": "mit"})
    assert "context_size is ignored" in yard.said("warning") and "license" not in yard.said("warning")


@pytest.mark.parametrize("policy", [OPERATOR, CLIENT])
def test_a_config_may_name_weights_that_the_operator_has_linked(yard, host, gguf, tmp_path, policy):
    (tmp_path / "elsewhere.gguf").write_bytes(gguf)
    (yard.models / "mine.gguf").symlink_to(tmp_path / "elsewhere.gguf")
    host.put("/org/repo/main/base.yaml", DEFINITION)
    overrides = {"parameters": {"model": "mine.gguf"}}
    yard.install({"url": "github:org/repo/base.yaml", "name": "mine", "overrides": overrides}, policy)
    assert Catalog(yard.settings).find("mine").facts and not yard.said("warning")
