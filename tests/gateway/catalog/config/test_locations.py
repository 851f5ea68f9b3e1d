import pytest

from gateway.catalog import Download
from gateway.catalog.check import check_config
from gateway.errors import YardError

URI = "https://models.example/a/tiny-chat.Q4_0.gguf"


@pytest.mark.parametrize("uri", [URI, f"{URI}?download=true", "huggingface://me/repo/tiny-chat.Q4_0.gguf"])
def test_a_uri_as_the_model_is_a_download_under_its_own_name(folder, uri):
    model = folder.model(weights=uri)
    assert model.downloads == (Download("tiny-chat.Q4_0.gguf", uri),)
    assert (model.weights, model.warnings) == (folder.path / "tiny-chat.Q4_0.gguf", ())


def test_common_file_names_of_two_repositories_do_not_collide(folder):
    one, other = (folder.model(weights=f"hf://{owner}/r/ggml-model-q4_0.gguf").weights for owner in "ab")
    assert one != other


def test_download_files_gives_a_uri_its_name_and_digest(folder):
    model = folder.model(f"download_files: [{{filename: x.gguf, uri: '{URI}', sha256: {'A' * 64}}}]", URI)
    assert model.downloads == (Download("x.gguf", URI, "a" * 64),)
    assert model.weights == folder.path / "x.gguf"


def test_a_sentence_transformer_is_named_as_on_the_hub(folder):
    (download,) = folder.model("backend: huggingface-embeddings", "all-MiniLM-L6-v2").downloads
    assert download.uri == "huggingface://sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("name", ["sub/w.gguf", "sub\\w.gguf", "file://sub/w.gguf", "{folder}/sub/w.gguf"])
def test_local_paths(folder, name):
    assert folder.model(weights=name.format(folder=folder.path)).weights == folder.path / "sub/w.gguf"


@pytest.mark.parametrize(
    ("keys", "weights", "words"),
    [
        ("", "ollama://gemma:2b", "ollama:// URIs are not supported"),
        ("", "oci://image", "oci:// URIs are not supported"),
        (f"download_files: [{{filename: ../x, uri: '{URI}'}}]", "w.gguf", "outside the models folder"),
        (f"download_files: [{{filename: x, uri: '{URI}', sha256: abc}}]", "w.gguf", "not 64 hex digits"),
        (f"download_files: [{{filename: a.py, uri: '{URI}'}}]", "w.gguf", "may not be downloaded"),
        ("download_files: [{filename: x}]", "w.gguf", "items with filename and uri"),
    ],
)
def test_what_cannot_be_fetched_is_refused(folder, keys, weights, words):
    assert words in folder.refusal(keys, weights)


@pytest.mark.parametrize(
    "config",
    [
        {"parameters": {"model": "../x.gguf"}},
        {"parameters": {"model": "file:///x.gguf"}},
        {"parameters": {"model": "link/x.gguf"}},
        {"mmproj": "~/x.gguf"},
        {"lora_adapters": ["..\\x.gguf"]},
        {"template": {"chat": "../secret"}},
        {"backend": "diffusion", "options": ["vae_path:/x"]},
    ],
)
def test_only_the_operators_config_may_name_files_outside_the_folder(folder, config):
    (folder.path / "link").symlink_to(folder.path.parent)
    assert check_config(config, "entry", folder.settings, trusted=True).model
    with pytest.raises(YardError, match="outside the models folder"):
        check_config(config, "entry", folder.settings, trusted=False)


def test_a_strangers_config_may_not_fetch_another(folder):
    with pytest.raises(YardError, match="would be a config"):
        check_config(
            {"download_files": [{"filename": "x.YAML", "uri": URI}]}, "entry", folder.settings, trusted=False
        )


def test_a_file_that_the_operator_has_linked_is_not_fetched(folder, tiny_weights):
    (folder.path / "linked.gguf").symlink_to(tiny_weights)
    for model in (
        folder.model(f"download_files: [{{filename: linked.gguf, uri: '{URI}'}}]", URI),
        folder.model(weights="https://models.example/linked.gguf"),
    ):
        assert (model.weights.name, model.downloads, model.warnings) == ("linked.gguf", (), ())
