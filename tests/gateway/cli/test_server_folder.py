"""Commands that run in another folder than the server does."""

import json
import shutil

import click
import pytest
from click.testing import CliRunner

from gateway.catalog.location import folder_id
from gateway.cli import server_folder
from gateway.cli.options import CLIENT_SETTINGS, with_settings
from tests.support.server import Server, llamayard
from tests.support.tiny_models import write_tiny_model

KEY = {"authorization": "Bearer k"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server_folder"), API_KEY="k").start()
    yield server
    server.stop()


@pytest.fixture
def chosen(server, tmp_path, monkeypatch):
    """The folder that a command in `tmp_path` would install into, and what it says about that."""
    monkeypatch.chdir(tmp_path)

    @click.command()
    @with_settings("MODELS_PATH", *CLIENT_SETTINGS)
    def command(settings):
        click.echo(server_folder.with_install_folder(settings).models_path)

    def run(*flags, key="k"):
        result = CliRunner().invoke(
            command, ["--address", f"127.0.0.1:{server.port}", "--api-key", key, *flags]
        )
        assert result.exit_code == 0, result.output
        return result.stdout.strip(), result.stderr

    return run


def test_pull_installs_a_local_file_where_the_server_looks(server, tmp_path):
    def run(*arguments):
        done = llamayard(
            *arguments, cwd=tmp_path, env={"ADDRESS": f"127.0.0.1:{server.port}", "API_KEY": "k"}
        )
        assert done.returncode == 0, done.stderr
        return done

    empty = run("ls").stdout
    assert str(server.models) in empty
    assert "MODELS_PATH" in empty
    write_tiny_model(tmp_path / "tiny.gguf", "llama")
    assert f"Installed tiny in {server.models}." in run("pull", f"file://{tmp_path}/tiny.gguf").stdout
    assert [model["name"] for model in json.loads(run("ls", "--json").stdout)] == ["tiny"]
    assert not (tmp_path / "models").exists()

    (tmp_path / "models").mkdir()
    done = run("pull", f"file://{tmp_path}/tiny.gguf", "--name", "here")
    assert f"reads {server.models}, so it will not see a model in {tmp_path / 'models'}" in done.stderr
    assert (tmp_path / "models/here.yaml").exists()
    assert not (server.models / "here.yaml").exists()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat", "/v1/messages"])
def test_an_unknown_model_names_the_folder_and_the_setting(server, path):
    body = {"model": "absent", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    response = server.http.post(path, json=body, headers=KEY)
    assert response.status_code == 404
    assert str(server.models) in response.text
    assert "MODELS_PATH" in response.text


def test_a_named_folder_is_kept_and_warned_of_unless_it_is_the_servers(server, chosen, tmp_path):
    folder, said = chosen("--models-path", "mine")
    assert folder == str(tmp_path / "mine")
    assert f"reads {server.models}" in said
    (tmp_path / "link").symlink_to(server.models)
    assert chosen("--models-path", "link") == (str(tmp_path / "link"), "")


def test_a_server_that_refuses_the_key_is_warned_of(server, chosen):
    folder, said = chosen(key="wrong")
    assert folder != str(server.models)
    assert "The API key is not valid" in said


def test_a_path_that_means_another_folder_here_is_not_used(server, chosen, monkeypatch):
    # As with a server in a container.
    monkeypatch.setattr(server_folder, "folder_id", lambda path: "elsewhere")
    folder, said = chosen()
    assert folder != str(server.models)
    assert "cannot reach that folder" in said


def test_folder_ids(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "link").symlink_to("a")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert folder_id(tmp_path / "a/new") == folder_id(tmp_path / "link/new")
    assert len({folder_id(tmp_path / name) for name in ("a", "copy", "a/new", "a/other")}) == 4
