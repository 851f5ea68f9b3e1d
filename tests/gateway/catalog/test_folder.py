import logging
import os
import shutil
from pathlib import Path

import pytest

from gateway.errors import YardError
from tests.support.headers import WHISPER, write_header

GOOD = "name: good\nparameters: {model: w.gguf}\n"


def error_of(folder, name):
    with pytest.raises(YardError) as failure:
        folder.catalog.find(name)
    return failure.value


def test_a_bare_file_is_served_with_or_without_its_suffix(folder):
    model = folder.catalog.find("w")
    assert folder.names() == ["w.gguf"]
    assert model.fingerprint == folder.catalog.find("w.gguf").fingerprint
    assert (model.path, model.weights, model.context_is_default) == (None, folder.path / "w.gguf", True)


def test_only_whole_models_that_no_config_uses_are_listed(folder, caplog):
    folder.write("good.yaml", GOOD)
    for part in (1, 2):
        write_header(folder.path / f"big-0000{part}-of-00002.gguf", "llama")
    write_header(folder.path / "mmproj.gguf", "clip")
    folder.write("ears.bin", WHISPER)
    for litter in ("notes.txt", ".hidden.yaml", "good.yaml.bak", "x.gguf.partial", "sub/deep.yaml"):
        folder.write(litter, "name: litter")
    folder.write("index.yaml", "- {name: entry, url: 'github:a/b/c.yaml'}")
    assert folder.names() == ["big-00001-of-00002.gguf", "ears.bin", "good"]
    assert folder.catalog.broken() == []
    assert "index.yaml holds no model config" in caplog.text
    assert len(folder.catalog.find("big").files) == 2


def test_a_model_is_known_by_its_name_key_and_else_by_its_file(folder):
    folder.write("one.YML", GOOD)
    folder.write("nameless.yaml", "parameters: {model: w.gguf}")
    assert folder.names() == ["good", "nameless"]
    assert folder.catalog.find("one").name == folder.catalog.find("good:latest").name == "good"


@pytest.mark.parametrize(("written", "asked"), [("cafe\u0301", "caf\u00e9"), ("👩\u200d🎨", "👩\u200d🎨")])
def test_names_beyond_ascii(folder, written, asked):
    folder.write(f"{written}.yaml", GOOD.replace("good", written))
    assert folder.catalog.find(asked).name == written


def test_weights_that_bear_the_models_name_need_no_key(folder):
    folder.write("w.yaml", "context_size: 300")
    assert folder.catalog.find("w").weights == folder.path / "w.gguf"


def test_a_config_without_weights_points_at_the_likely_slip(folder):
    folder.write("m.yaml", "name: m\nmodel: w.gguf\n")
    assert "no weights file is named (line 2 has model)" in error_of(folder, "m").cause


@pytest.mark.parametrize("name", ["../outside.gguf", "../outside", "/etc/hostname", "a\0b", "x" * 5000])
def test_a_name_is_never_joined_to_a_path(folder, name):
    shutil.copy(folder.path / "w.gguf", folder.path.parent / "outside.gguf")
    assert error_of(folder, name).code == "model_not_found"


def test_an_unknown_name_gets_the_nearest(folder):
    folder.write("good.yaml", GOOD)
    assert "Did you mean 'good'?" in error_of(folder, "Goood").remedy


def test_with_no_name_the_first_chat_model_answers(folder):
    write_header(folder.path / "a.gguf", "bert")
    assert folder.catalog.find(None).name == "w.gguf"
    shutil.rmtree(folder.path)
    assert "llamayard pull" in error_of(folder, None).remedy


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ("name: bad\nparameters:\n\tmodel: w.gguf\n", "line 3"),
        ("name: bad\nthreads: many\nparameters: {model: w.gguf}\n", "line 2"),
        ("", "line 1"),
        ("name:bad\n", "line 1"),
        (b"\x89PNG\r\n\x1a\n\0", "line"),
    ],
)
def test_a_broken_file_disables_only_its_own_model(folder, content, place):
    folder.write("good.yaml", GOOD)
    path = folder.write("bad.yaml", content)
    assert folder.names() == ["good"]
    assert [(each.name, each.path) for each in folder.catalog.broken()] == [("bad", path)]
    assert error_of(folder, "bad").cause.startswith(f"{path}, {place}")


def test_weights_are_not_served_bare_while_their_config_is_broken(folder):
    folder.write("file.yaml", "name: mine\nparameters:\n  model: w.gguf\n oops: 1\n")
    assert folder.names() == []
    assert error_of(folder, "mine").code == "model_config_invalid"


def test_a_pipe_or_a_dead_link_is_a_broken_config(folder):
    os.mkfifo(folder.path / "pipe.yaml")
    os.mkfifo(folder.path / "pipe.gguf")
    (folder.path / "link.yaml").symlink_to("nowhere")
    assert [each.name for each in folder.catalog.broken()] == ["link", "pipe"]


def test_an_edit_applies_at_once_even_with_the_same_size_and_time(folder):
    before = folder.model("context_size: 256")
    written = before.path.stat()
    before.path.write_text(before.path.read_text().replace("256", "512"))
    os.utime(before.path, ns=(written.st_atime_ns, written.st_mtime_ns))
    after = folder.catalog.find("m")
    assert after.spec.llama.context_size == 512
    assert after.fingerprint != before.fingerprint


def test_breaking_mending_renaming_and_deleting_apply_at_once(folder):
    path = folder.model().path
    folder.refusal("threads: [")
    assert folder.model().name == "m"
    path.write_text(GOOD)
    assert folder.names() == ["good"]
    path.unlink()
    assert error_of(folder, "good").code == "model_not_found"


def test_new_weights_change_the_fingerprint_and_a_chmod_does_not(folder):
    first = folder.model()
    first.weights.chmod(0o400)
    assert folder.catalog.find("m").fingerprint == first.fingerprint
    write_header(folder.path / "new", "llama", {".context_length": 77}).replace(first.weights)
    second = folder.catalog.find("m")
    assert second.fingerprint != first.fingerprint
    assert second.spec.llama.context_size == 77


def test_models_of_one_list_fail_and_reload_alone(folder):
    text = "- {name: a, parameters: {model: w.gguf}}\n- {name: b, threads: %s, parameters: {model: w.gguf}}\n"
    folder.write("list.yaml", text % 1)
    fingerprint = folder.catalog.find("a").fingerprint
    folder.write("list.yaml", text % "many")
    assert folder.catalog.find("a").fingerprint == fingerprint
    assert "list.yaml, line 2: threads" in error_of(folder, "b").cause


def test_config_file_is_read_last_and_wins(folder, tmp_path, caplog):
    folder.write("good.yaml", GOOD)
    (listed := tmp_path / "list.yaml").write_text("- {name: good, threads: 9, parameters: {model: w.gguf}}")
    folder.configure(config_file=listed)
    model = folder.catalog.find("good")
    assert (model.spec.threads, model.weights) == (9, folder.path / "w.gguf")
    assert "replaces the model 'good'" in caplog.text


def test_aliases_take_one_hop(folder):
    folder.write("good.yaml", GOOD)
    folder.write("more.yaml", "- {name: a, alias: good}\n- {name: b, alias: a}\n- {name: c, alias: gone}")
    assert folder.catalog.find("a").name == "good"
    assert [(model.name, model.alias_of) for model in folder.catalog.models()] == [
        ("a", "good"),
        ("good", ""),
    ]
    assert "line 2: alias: 'a' is an alias too" in error_of(folder, "b").cause
    assert "line 3: alias: There is no model named 'gone'" in error_of(folder, "c").cause


def test_a_disabled_model_is_neither_listed_nor_served(folder):
    folder.write("good.yaml", GOOD + "disabled: true")
    assert (folder.names(), folder.catalog.broken()) == ([], [])
    assert "is disabled" in error_of(folder, "good").cause


def test_a_warning_is_logged_once(folder, caplog):
    with caplog.at_level(logging.WARNING):
        folder.model("nbatch: 1")
        folder.names()
        folder.catalog.find("m")
    assert caplog.text.count("nbatch is ignored") == 1


def test_the_examples_are_valid(folder):
    shutil.copytree(Path(__file__).parents[3] / "models/examples", folder.path, dirs_exist_ok=True)
    models = folder.catalog.models()
    assert {"chat", "instruct", "embed", "gpt-4o"} <= {model.name for model in models}
    assert [warning for model in models for warning in model.config_warnings] == []
    assert folder.catalog.broken() == []


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ("temperature: 0.2\nweights: w.gguf", " (line 2 has weights)"),
        ("params: {model: w.gguf}", " (line 1 has params)"),
        ("temperature: 0.2", ""),
    ],
)
def test_a_config_without_weights_points_at_the_key_that_was_meant_to_name_them(folder, keys, hint):
    folder.write("m.yaml", keys)
    (broken,) = folder.catalog.broken()
    assert broken.error.cause.endswith(f"no weights file is named{hint}")
