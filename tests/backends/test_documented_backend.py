"""Runs the backend, the config and the setting exactly as docs/backends.md prints them."""

import json
import re
from pathlib import Path

import pytest

from tests.support.server import Server

PAGE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    server = Server(folder, PYTHON_BACKENDS=re.search(r"PYTHON_BACKENDS=(\S+)", block("sh"))[1])
    (folder / "word_vectors.py").write_text(block("python"))
    (server.models / "glove.yaml").write_text(block("yaml"))
    (server.models / "vectors.txt").write_text("red 3 0 0\napple 0 4 0\nsky 0 0 1\n")
    yield server.start()
    server.stop()


def test_it_is_about_fifty_lines():
    assert len(block("python").splitlines()) <= 55


def test_the_printed_request_is_answered(server):
    path, body = re.search(r"curl localhost:8080(\S+) -d '(.*)'", block("sh")).groups()
    answer = server.http.post(path, json=json.loads(body)).json()
    assert answer["data"][0]["embedding"] == pytest.approx([0.6, 0.8, 0])
    assert (answer["usage"]["prompt_tokens"], answer["llamayard"]["device"].upper()) == (2, "CPU")


def test_lists_dimensions_and_unknown_words(server):
    reply = server.openai.embeddings.create(model="glove", input=["Red sky", "llama"], dimensions=2)
    assert [item.embedding for item in reply.data] == [[1, 0], [0, 0]]


@pytest.mark.parametrize("fields", [{"input": [1, 2]}, {"dimensions": 4}])
def test_its_refusals_name_the_field(server, fields):
    response = server.http.post("/v1/embeddings", json={"model": "glove", "input": "red", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_another_job_is_refused_with_the_one_that_it_can_do(server):
    response = server.chat("glove")
    assert response.status_code == 400
    assert "it can do: embeddings" in response.json()["error"]["message"]


def test_a_ragged_file_fails_the_load(server):
    (server.models / "ragged.txt").write_text("red 1 2\napple 1\n")
    server.add_model("ragged", backend="words", parameters={"model": "ragged.txt"})
    response = server.http.post("/v1/embeddings", json={"model": "ragged", "input": "red"})
    assert response.status_code == 503
    assert "ragged.txt is not a file of word vectors" in response.json()["error"]["message"]
