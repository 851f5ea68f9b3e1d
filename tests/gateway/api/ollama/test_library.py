"""/api/pull and /api/delete, with a gallery on a loopback host."""

import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import ollama
import pytest

from gateway.gallery.ollama.names import file_safe
from tests.support.dialects import lines, ollama_client
from tests.support.server import Server
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("local") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(tmp_path_factory, weights):
    handler = partial(SimpleHTTPRequestHandler, directory=weights.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}"
        file = {"filename": "tiny.gguf", "uri": f"{url}/tiny.gguf", "sha256": digest_of(weights)}
        entry = {"name": "tiny", "files": [file], "overrides": {"parameters": {"model": "tiny.gguf"}}}
        weights.with_name("index.yaml").write_text(json.dumps([entry]))
        galleries = json.dumps([{"name": "local", "url": f"{url}/index.yaml"}])
        server = Server(tmp_path_factory.mktemp("library"), GALLERIES=galleries, HF_ENDPOINT=url)
        yield server.start()
        server.stop()
        host.shutdown()


def digest_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_pull_run_and_delete(server, weights):
    client = ollama_client(server)
    steps = list(client.pull("tiny:latest", stream=True))
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    *_, downloaded = (step for step in steps if step.digest)
    assert downloaded.digest == f"sha256:{digest_of(weights)}"
    assert downloaded.completed == downloaded.total == weights.stat().st_size
    assert client.pull("tiny").status == "success"
    assert client.generate("tiny", "Hi", options={"num_predict": 2}).eval_count == 2

    assert client.delete("TINY:latest").status == "success"
    assert (client.list().models, client.ps().models) == ([], [])
    assert not (server.models / "tiny.gguf").exists()
    with pytest.raises(ollama.ResponseError, match="not found") as raised:
        client.delete("tiny")
    assert raised.value.status_code == 404


def test_unknown_model_is_an_error_line(server):
    first, *_, last = lines(server.http.post("/api/pull", json={"name": "absent"}))
    assert first == {"status": "pulling manifest"}
    assert "absent" in last["error"]
    with pytest.raises(ollama.ResponseError, match="absent"):
        ollama_client(server).pull("absent")


def test_model_from_the_hub_is_found_by_the_name_it_was_pulled_under(dialects):
    name = "hf.co/Owner/Repo-GGUF:Q4_K_M"
    dialects.add_scripted(file_safe(name))
    assert ollama_client(dialects).generate(name, "Hi").response == "Hello there"


def test_operator_can_forbid_changes(serve):
    server = serve(DISABLE_GALLERY_ENDPOINT="true")
    config = server.add_scripted("kept")
    for method, path in (("POST", "/api/pull"), ("DELETE", "/api/delete")):
        assert server.http.request(method, path, json={"model": "kept"}).status_code == 403
    assert config.exists()
