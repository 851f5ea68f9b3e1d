"""The command and the routes that import, and Ollama's create and copy, with one real server."""

import ollama
import pytest
import yaml

from tests.support.dialects import lines
from tests.support.ollama_store import OllamaStore
from tests.support.server import HI, Server, wait_for

USER = {"authorization": "Bearer user"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, gguf):
    folder = tmp_path_factory.mktemp("imports")
    store = OllamaStore(folder / "ollama")
    store.put("tiny:1b", model=gguf, template="S:{{ .System }} U:{{ .Prompt }} A:", system="Base")
    store.put("other", model=gguf)
    store.put("cloud")
    server = Server(folder / "server", OLLAMA_MODELS=store.root, API_KEY="user", ADMIN_KEY="admin").start()
    server.http.headers["authorization"] = "Bearer admin"
    server.store = store
    yield server
    server.stop()


@pytest.fixture
def client(server):
    if not (server.models / "tiny-1b.yaml").exists():
        job = server.http.post("/admin/imports", json={"id": "ollama@tiny:1b"}).json()["uuid"]
        wait_for(lambda: server.get(f"/models/jobs/{job}")["processed"])
        assert server.get(f"/models/jobs/{job}")["error"] is None
    return ollama.Client(server.url, headers=dict(server.http.headers), timeout=240, trust_env=False)


def prompt(server, model):
    return server.http.post("/apply-template", json={"model": model, "messages": HI}).json()["prompt"]


def config(server, name):
    return yaml.safe_load((server.models / f"{name}.yaml").read_text())


def test_empty_list_points_to_import(server):
    assert "(2 in Ollama): see `llamayard import`" in server.cli("ls").stdout


def test_only_an_admin_imports_and_only_what_was_found(server, gguf):
    for method, path in (
        ("GET", "/admin/imports"),
        ("POST", "/admin/imports"),
        ("POST", "/api/create"),
        ("POST", "/api/copy"),
    ):
        assert server.http.request(method, path, json={"id": "other"}, headers=USER).status_code == 403
    assert server.http.post("/admin/imports", json={"id": str(server.store.blob(gguf))}).status_code == 404
    assert server.http.post("/admin/imports", json={"id": "other", "name": "../up"}).status_code == 400
    cloud, other, _ = server.get("/admin/imports")["models"]
    assert "cloud model" in cloud["problem"]
    assert other == {
        "id": "ollama@other",
        "name": "other",
        "store": "ollama",
        "model": "other",
        "imported": False,
        "size_bytes": len(gguf),
        "needs_conversion": False,
        "problem": None,
    }


def test_imported_model_answers_under_its_old_name(server, client):
    assert [model.model for model in client.list().models] == ["tiny:1b"]
    assert client.chat("tiny:1b", HI, options={"num_predict": 2}).eval_count == 2
    assert prompt(server, "tiny:1b") == "S:Base U:Hi A:"


def test_create_and_copy_share_the_worker(server, client):
    created = client.create("me/mario:v1", from_="TINY:1b", system="Mario", parameters={"num_predict": 3})
    assert created.status == client.copy("me/mario:v1", "twin").status == "success"
    assert config(server, "twin") == {"name": "twin", "base": "me/mario:v1"}
    assert client.chat("twin", HI).eval_count == 3 and prompt(server, "twin") == "S:Mario U:Hi A:"
    assert [worker["model"] for worker in server.workers()] == ["tiny:1b"]

    # Made from itself, or from its own preset, it keeps what it had.
    *_, last = client.create("me/mario:v1", from_="twin", parameters={"top_k": 1}, stream=True)
    assert last.status == "success" and client.show("twin").details.parent_model == "tiny:1b"
    own = {"name": "me/mario:v1", "base": "tiny:1b", "system_prompt": "Mario"}
    assert config(server, "me__mario-v1") == own | {"parameters": {"max_tokens": 3, "top_k": 1}}
    assert config(server, "twin") == own | {"name": "twin", "parameters": {"max_tokens": 3}}

    client.create("long", from_="twin", parameters={"num_ctx": 256})
    assert "base" not in config(server, "long") and prompt(server, "long") == "S:Mario U:Hi A:"
    assert server.workers("long")[0]["context_size"] == 256
    for name in ("long", "twin", "me/mario:v1"):
        assert client.delete(name).status == "success"
    assert (server.models / "tiny-1b.link.gguf").exists()


def test_copy_and_delete_rename_a_model(server, client, gguf):
    (server.folder / "own.gguf").write_bytes(gguf)
    assert server.cli("pull", server.folder / "own.gguf", "--name", "old").returncode == 0
    (weights,) = set(server.models.glob("*.gguf")) - set(server.models.glob("*.link.gguf"))
    client.create("old", from_="old", system="Mario", parameters={"stop": ["a"], "num_ctx": 256})
    before = config(server, "old")
    assert (before["system_prompt"], before["context_size"]) == ("Mario", 256)
    client.create("new", from_="old", parameters={"stop": ["b"]})
    client.delete("old")
    assert config(server, "new") == before | {"name": "new", "stopwords": ["a", "b"]}
    assert client.chat("new", HI, options={"num_predict": 1}).done

    client.copy("new", "edited")
    with (server.models / "edited.yaml").open("a") as file:
        file.write("# Mine\n")
    with pytest.raises(ollama.ResponseError, match="base of 'edited'"):
        client.delete("new")
    client.delete("edited")
    client.delete("new")
    assert not weights.exists()


def test_a_copy_does_not_replace_a_model_whose_name_is_much_the_same(server, client):
    client.create("a:1", from_="tiny:1b", system="Mine")
    for name in ("a-1", "A:1"):
        with pytest.raises(ollama.ResponseError, match="too much like"):
            client.copy("tiny:1b", name)
    assert config(server, "a-1")["system_prompt"] == "Mine"
    client.delete("a:1")


def test_create_refuses_or_reports_what_it_cannot_do(server, client):
    def create(**fields):
        return server.http.post("/api/create", json={"model": "new", "from": "tiny:1b", **fields})

    client.copy("tiny:1b", "copy")
    for fields, status, text in (
        ({"from": "absent"}, 404, "not found"),
        ({"from": ""}, 400, "from is required"),
        ({"model": "tiny:1b", "from": "copy"}, 409, "another model"),
        ({"model": "../up"}, 400, "cannot be a model's name"),
        ({"parameters": {"temperature": "hot"}}, 400, "parameters.temperature"),
        ({"template": "{{ if }}"}, 400, "template:1"),
        ({"quantize": "q4_0"}, 400, "quantize is not supported"),
    ):
        refused = create(**fields)
        assert (refused.status_code, text in refused.json()["error"]) == (status, True), refused.text
    *notes, last = lines(create(parameters={"numa": True}, messages=HI))
    assert last["llamayard"]["ignored"] == ["messages", "parameters.numa"] and len(notes) == 2
    client.delete("new")
    client.delete("copy")


def test_command_lists_imports_all_and_explains_a_source_that_has_gone(server, client, gguf):
    assert "imported" in next(line for line in server.cli("import").stdout.splitlines() if "tiny:1b" in line)
    result = server.cli("import", "--all")
    assert result.returncode == 0, result.stderr
    for text in ("Skipped cloud", "tiny:1b is imported already", "Imported other as other"):
        assert text in result.stdout
    failed = server.cli("import", "tiny:2b", "./absent")
    assert (
        failed.returncode == 1 and "Did you mean 'tiny:1b'?" in failed.stderr and "no file" in failed.stderr
    )
    server.store.blob(gguf).unlink()
    with pytest.raises(ollama.ResponseError, match="which has gone"):
        client.chat("other", HI)
