import pytest

from gateway.errors import YardError


def test_shared_files_go_with_their_last_user(yard, entry):
    template = {"prompt_templates": [{"name": "chat", "content": "{{.Input}}"}]}
    for name in ("a", "b"):
        yard.install(entry(template={"chat": "chat"}) | template | {"name": name})
    assert yard.delete("a") == ["a.yaml"]
    assert sorted(yard.delete("b")) == ["b.yaml", "chat.tmpl", "tiny.gguf"] and yard.files() == []


@pytest.mark.parametrize(
    "config",
    ["parameters: {model: tiny.gguf}", "disabled: true\nparameters: {model: tiny.gguf}", "x: [tiny.gguf"],
)
def test_weights_that_any_other_config_names_stay(yard, entry, config):
    yard.install(entry())
    (yard.models / "other.yaml").write_text(config)
    yard.delete("tiny")
    assert yard.files() == ["other.yaml", "tiny.gguf"]


def test_a_link_is_deleted_and_its_target_is_not(yard, tmp_path, gguf):
    (tmp_path / "w.gguf").write_bytes(gguf)
    (yard.models / "w.gguf").symlink_to(tmp_path / "w.gguf")
    (yard.models / "file.yml").write_text("name: mine\nparameters: {model: w.gguf}")
    assert yard.delete("mine") == ["file.yml", "w.gguf"] and (tmp_path / "w.gguf").exists()


def test_a_bare_file_is_deleted_and_an_alias_takes_nothing_with_it(yard, entry, gguf):
    yard.install(entry())
    (yard.models / "bare.gguf").write_bytes(gguf)
    (yard.models / "other.yaml").write_text("alias: tiny")
    assert (yard.delete("bare"), yard.delete("other")) == (["bare.gguf"], ["other.yaml"])
    assert yard.files() == ["tiny.gguf", "tiny.yaml"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a", "conflict"),
        ("a.gguf", "conflict"),
        ("c", "model_not_found"),
        ("../x", "model_not_found"),
        ("", "model_not_found"),
    ],
)
def test_what_is_not_deleted(yard, tmp_path, gguf, name, code):
    (tmp_path / "x.yaml").write_text("name: x")
    (yard.models / "a.gguf").write_bytes(gguf)
    (yard.models / "list.yaml").write_text("- {name: a, backend: llama}\n- {name: b, backend: llama}")
    with pytest.raises(YardError) as caught:
        yard.delete(name)
    assert caught.value.code == code
    assert yard.files() == ["a.gguf", "list.yaml"] and (tmp_path / "x.yaml").exists()
