"""The embeddings and rerank routes, on real models, against figures from sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from tests.support import weights
from tests.support.oracle import DOCUMENTS, QUERY, SENTENCES, recorded
from tests.support.server import Server

MARKERS = 2


def apple(count):
    return " apple" * count


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("embeddings"))
    weights.install(server, "minilm")
    weights.install(server, "minilm-rerank")
    server.add_model("embed", server.models / "minilm.gguf", embeddings=True, parameters={"batch": 64})
    for rule in ("trim", "error"):
        server.add_model(rule, server.models / "minilm.gguf", embeddings=True, overflow=rule)
    server.add_model("trim-rerank", server.models / "minilm-rerank.gguf", overflow="trim")
    yield server.start()
    server.stop()


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url)


def embed(server, texts, model="minilm", **fields):
    reply = server.openai.embeddings.create(model=model, input=texts, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def post(server, path="/v1/embeddings", **body):
    return server.http.post(path, json={"model": "minilm", **body})


def rerank(server, **body):
    given = {"model": "minilm-rerank", "query": QUERY, "documents": DOCUMENTS}
    return server.http.post("/v1/rerank", json=given | body)


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_match_sentence_transformers(server, fields):
    vectors = embed(server, SENTENCES, **fields)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (vectors * recorded()["minilm"]).sum(axis=1).min() >= 0.999


def test_an_input_longer_than_the_batch_is_read_whole(server):
    first, second = (
        post(server, model="embed", input=text).json() for text in (apple(300), apple(64) + " river" * 236)
    )
    vectors = [reply["data"][0]["embedding"] for reply in (first, second)]
    assert np.shape(vectors) == (2, 384)
    assert np.dot(*vectors) < 0.95
    assert first["usage"] == second["usage"] == {"prompt_tokens": 302, "total_tokens": 302}
    (before,) = server.workers("embed")
    with pytest.raises(openai.BadRequestError, match="602 tokens but 'embed' holds 512") as refusal:
        embed(server, apple(600), "embed")
    assert refusal.value.code == "context_length_exceeded"
    assert embed(server, apple(512 - MARKERS), "embed").shape == (1, 384)
    assert server.workers("embed")[0]["pid"] == before["pid"]


def test_truncation_keeps_the_start_and_says_what_it_cut(server):
    reply = post(server, input=apple(510) + " river" * 90, truncate=True).json()
    assert (reply["usage"]["prompt_tokens"], reply["llamayard"]["trimmed_tokens"]) == (512, 90)
    np.testing.assert_allclose(reply["data"][0]["embedding"], embed(server, apple(510))[0], atol=1e-5)


def test_a_huge_text_is_judged_by_its_start(server):
    assert "input[1] is about 1000" in post(server, input=["a", apple(1_000_000)]).json()["error"]["message"]
    assert post(server, input=" " * 100_000 + "apple").json()["usage"]["prompt_tokens"] == 1 + MARKERS


def test_token_arrays_equal_their_text_with_or_without_markers(server):
    tokens = post(server, "/v1/tokenize", content="red apple").json()["tokens"]
    (expected,) = embed(server, "red apple")
    np.testing.assert_allclose(embed(server, tokens), [expected], atol=1e-5)
    np.testing.assert_allclose(embed(server, [tokens, [101, *tokens, 102]]), [expected] * 2, atol=1e-3)


def test_text_that_spells_a_marker_stays_text(server):
    assert post(server, input="[SEP]").json()["usage"]["prompt_tokens"] == 3 + MARKERS


def test_dimensions_cut_and_scale_again(server):
    start = embed(server, "apple")[0, :64]
    np.testing.assert_allclose(embed(server, "apple", dimensions=64)[0], start / np.linalg.norm(start), 1e-4)


def test_a_long_list_and_many_callers_keep_their_order(server):
    texts = [f"item {n}" for n in range(200)]
    listed = embed(server, texts)
    with ThreadPoolExecutor(16) as pool:
        singles = np.concatenate(list(pool.map(lambda text: embed(server, text), texts[::5])))
    assert (singles @ listed.T).argmax(axis=1).tolist() == list(range(0, 200, 5))


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": []}, "input", "input"),
        ({"input": ["a", ""]}, "input", "input[1] is empty"),
        ({"input": [30522]}, "input", "ids run from 0 to 30521"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": "a", "dimensions": 385}, "dimensions", "has 384"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ({"input": "a", "model": "minilm-rerank"}, "model", "it can do: rerank"),
    ],
)
def test_a_bad_request_names_its_field(server, body, param, words):
    response = post(server, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_an_unknown_field_is_reported(server):
    assert post(server, input="a", task="query").json()["llamayard"]["ignored"] == ["task"]


def test_an_embedding_model_says_that_it_cannot_chat(server):
    response = server.chat("minilm")
    assert response.status_code == 400
    assert "it can do: embeddings" in response.text


def test_ollama_embed(server, client):
    reply = client.embed("minilm:latest", SENTENCES)
    np.testing.assert_allclose(reply.embeddings, embed(server, SENTENCES), atol=1e-5)
    assert reply.prompt_eval_count == post(server, input=SENTENCES).json()["usage"]["prompt_tokens"]
    assert reply.total_duration > 0
    assert len(client.embed("minilm", "apple", dimensions=8).embeddings[0]) == 8
    assert client.embed("minilm", []).embeddings == []


@pytest.mark.parametrize("path", ["/api/embed", "/api/embeddings"])
def test_an_empty_ollama_request_loads_the_model_and_has_a_whole_receipt(server, path):
    receipt = post(server, path).json()["llamayard"]
    assert receipt.keys() == post(server, input="a").json()["llamayard"].keys()
    assert receipt["device"] == "CPU"


def test_ollama_embed_cuts_unless_the_request_or_the_config_forbids_it(server, client):
    cut = client.embed("minilm", apple(510) + " river" * 90)
    assert cut.prompt_eval_count == 512
    np.testing.assert_allclose(cut.embeddings, embed(server, apple(510)), atol=1e-5)
    for path, field in (("/api/embed", "input"), ("/api/embeddings", "prompt")):
        assert post(server, path, **{field: apple(600)}).json()["llamayard"]["trimmed_tokens"] == 90
    for model, truncate in (("minilm", False), ("error", None)):
        with pytest.raises(ollama.ResponseError, match="holds 512") as refusal:
            client.embed(model, apple(600), truncate=truncate)
        assert refusal.value.status_code == 400
    assert client.embed("error", apple(600), truncate=True).prompt_eval_count == 512


def test_overflow_trim_cuts_unless_the_request_forbids_it(server):
    texts = {"model": "trim", "input": [apple(600), "a", apple(520)]}
    assert post(server, **texts).json()["llamayard"]["trimmed_tokens"] == 100
    assert post(server, **texts, truncate=False).status_code == 400
    pair = {"model": "trim-rerank", "documents": [apple(600)]}
    assert rerank(server, **pair).json()["llamayard"]["trimmed_tokens"] == 98
    assert rerank(server, **pair, truncate=False).status_code == 400


def test_the_older_ollama_route_does_not_scale(server, client):
    vector = np.array(client.embeddings("minilm", "apple").embedding)
    assert np.linalg.norm(vector) > 2
    np.testing.assert_allclose(vector / np.linalg.norm(vector), embed(server, "apple")[0], atol=1e-5)


def test_order_and_scores_match_the_cross_encoder(server):
    reply, expected = rerank(server).json(), recorded()["minilm-rerank"]
    assert [result["index"] for result in reply["results"]] == np.argsort(expected)[::-1].tolist()
    for result in reply["results"]:
        assert result["relevance_score"] == pytest.approx(expected[result["index"]], abs=0.03)
        assert result["document"] == {"text": DOCUMENTS[result["index"]]}
    assert reply["usage"]["total_tokens"] == 136


def test_top_n_and_document_objects(server):
    documents = [{"text": text} for text in DOCUMENTS]
    results = rerank(server, documents=documents, top_n=2, return_documents=False).json()["results"]
    assert [sorted(result) for result in results] == [["index", "relevance_score"]] * 2
    assert [result["index"] for result in results] == [4, 1]
    assert len(rerank(server, documents=["", "a"], top_n=9).json()["results"]) == 2


def test_texts_get_the_reply_of_tei(server):
    response = rerank(server, documents=None, texts=DOCUMENTS, top_n=2, return_text=True)
    assert [(rank["index"], rank["text"]) for rank in response.json()] == [(i, DOCUMENTS[i]) for i in (4, 1)]
    assert '"ignored":[]' in response.headers["x-llamayard"]
    assert sorted(rerank(server, documents=None, texts=["a"]).json()[0]) == ["index", "score"]
    assert rerank(server, texts=["a"]).json()["llamayard"]["ignored"] == ["texts"]
    assert rerank(server, documents=None).json()["error"]["param"] == "documents"


def test_a_pair_that_is_too_long_is_refused_or_cut(server):
    error = rerank(server, documents=["a", apple(600)]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "documents[1] is 610 tokens but 'minilm-rerank' holds 512" in error["message"]
    assert rerank(server, documents=[apple(600)], truncate=True).json()["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    "body", [{"documents": []}, {"query": ""}, {"top_n": 0}, {"model": "minilm"}], ids=",".join
)
def test_a_bad_rerank_request_names_its_field(server, body):
    response = rerank(server, **body)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, [*body])
