"""Ollama's listings, on the header of a real GGUF file."""

import os
import re

import ollama
import pytest

from tests.support.dialects import ollama_client
from tests.support.server import Server
from tests.support.tiny_models import CHATML, write_tiny_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("ollama_models"))
    weights = write_tiny_model(server.folder / "tiny.gguf", context_size=32768)
    server.add_model("Tiny", weights, context_size=256, stopwords=["END"], parameters={"temperature": 0.1})
    server.add_model("roomy:1b", weights)
    os.utime(server.add_scripted("old"), (0, 0))
    (server.models / "broken.yaml").write_text("name: [")
    yield server.start()
    server.stop()


@pytest.fixture(scope="module")
def client(server):
    return ollama_client(server)


def loaded(client, name):
    (entry,) = (model for model in client.ps().models if model.model == name)
    return entry


def test_version_is_three_numbers(server):
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.get("/api/version")["version"])
    assert server.http.head("/api/version").status_code == server.http.head("/").status_code == 200


def test_tags(server, client):
    *newer, oldest = client.list().models
    assert oldest.model == "old:latest"
    assert {model.model for model in newer} == {"Tiny:latest", "roomy:1b"}
    for model in newer:
        assert re.fullmatch("[0-9a-f]{64}", model.digest)
        assert model.size == (server.models / "tiny.gguf").stat().st_size
        assert (model.details.format, model.details.family) == ("gguf", "llama")
    assert all(entry["name"] == entry["model"] for entry in server.get("/api/tags")["models"])


def test_show(server, client):
    shown = client.show("tiny:latest")
    assert shown.template == CHATML
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == 32768
    assert shown.details.parameter_size == f"{shown.modelinfo['general.parameter_count'] / 1000:.0f}K"
    parameters = dict(line.split() for line in shown.parameters.splitlines())
    assert parameters.items() >= {"num_ctx": "256", "temperature": "0.1", "stop": '"END"'}.items()
    assert client.show("old").modelinfo == {}


def test_broken_config_is_named_rather_than_missing(client):
    with pytest.raises(ollama.ResponseError, match=r"broken\.yaml"):
        client.show("broken:latest")


def test_ps_gives_what_the_worker_allocated(server, client):
    client.generate("tiny")
    (worker,) = server.workers("Tiny")
    entry = loaded(client, "Tiny:latest")
    devices = worker["placement"]["devices"]
    parts = [device[f"{part}_bytes"] for device in devices for part in ("weights", "kv", "compute")]
    assert (entry.size, entry.size_vram, entry.context_length) == (sum(parts), 0, 256)


def ignored_with(server, model, **options):
    request = {"model": model, "prompt": "Hi", "stream": False, "options": {"num_predict": 1, **options}}
    return server.http.post("/api/generate", json=request).raise_for_status().json()["llamayard"]["ignored"]


def test_the_default_context_is_published_and_serves_every_num_ctx_within_it(server, client):
    def published():
        shown = server.http.post("/api/show", json={"model": "roomy:1b"}).json()
        return shown["max_model_len"], server.openai.models.retrieve("roomy:1b").max_model_len

    assert published() == (32768, 32768)
    assert ignored_with(server, "roomy:1b") == []
    assert loaded(client, "roomy:1b").context_length == 32768
    assert published() == (32768, 32768)
    pid = server.workers("roomy:1b")[-1]["pid"]
    assert ignored_with(server, "roomy:1b", num_ctx=32768) == []
    assert server.chat("roomy:1b", max_tokens=1).status_code == 200
    assert ignored_with(server, "roomy:1b", num_ctx=512) == ["options.num_ctx"]
    assert server.workers("roomy:1b")[-1]["pid"] == pid


def test_num_ctx_leaves_a_configured_context_alone(server, client):
    assert ignored_with(server, "tiny", num_ctx=256) == []
    assert ignored_with(server, "tiny", num_ctx=4096) == ["options.num_ctx"]
    assert loaded(client, "Tiny:latest").context_length == 256


def test_think_is_refused_for_a_model_that_cannot(client):
    with pytest.raises(ollama.ResponseError, match="does not support thinking"):
        client.generate("tiny", "Hi", think=True)
