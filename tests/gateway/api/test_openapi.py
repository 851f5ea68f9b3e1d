"""The OpenAPI document against real requests and replies."""

import pytest
from jsonschema import Draft202012Validator

from tests.support.dialects import COLOUR, PAINT, events, lines
from tests.support.server import HI

CHAT = {"model": "smollm2", "messages": HI}
FORCED = {"tools": [PAINT], "tool_choice": "required", "parallel_tool_calls": False}
GENERATIONS = [
    ("/v1/chat/completions", CHAT | {"max_tokens": 2, "stop": "x", "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", CHAT | FORCED | {"stream_options": {"include_usage": True}}),
    (
        "/v1/completions",
        {"model": "smollm2", "prompt": "Hi you", "max_tokens": 2, "echo": True, "logprobs": 1},
    ),
    ("/v1/edits", {"model": "smollm2", "instruction": "Fix", "input": ["teh"], "max_tokens": 2}),
    ("/v1/responses", {"model": "smollm2", "input": "Hi", "max_output_tokens": 2, "top_logprobs": 1}),
    ("/v1/messages", CHAT | {"max_tokens": 2, "system": "Be brief"}),
    ("/completion", {"model": "smollm2", "prompt": ["Hi", [100, "a"]], "n_predict": 2, "n_probs": 1}),
    ("/api/chat", CHAT | {"format": COLOUR, "keep_alive": "5m"}),
    ("/api/generate", {"model": "smollm2", "prompt": "Hi", "logprobs": True, "options": {"num_predict": 2}}),
]
READERS = {"text/event-stream": events, "application/x-ndjson": lines}


@pytest.fixture(scope="module")
def document(chat_server):
    return chat_server.get("/openapi.json")


def check(document, value, content, media_type="application/json"):
    Draft202012Validator(content[media_type]["schema"] | {"components": document["components"]}).validate(
        value
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((path, body | {"stream": stream}) for path, body in GENERATIONS for stream in (False, True)),
        ("/v1/responses/input_tokens", {"model": "smollm2", "input": "Hi"}),
        ("/v1/messages/count_tokens", CHAT),
        ("/v1/tokenize", {"model": "smollm2", "content": "Hi"}),
        ("/v1/detokenize", {"model": "smollm2", "tokens": [100]}),
        ("/apply-template", CHAT),
        *((path, None) for path in ("/health", "/props", "/lora-adapters")),
        ("/api/show", {"model": "smollm2"}),
        *((path, None) for path in ("/v1/models", "/api/tags", "/api/ps", "/api/version")),
    ],
)
def test_request_and_reply_fit_the_document(chat_server, document, path, body):
    method = "post" if body else "get"
    operation = document["paths"][path][method]
    if body:
        check(document, body, operation["requestBody"]["content"])
    response = chat_server.http.request(method, path, json=body)
    assert response.status_code == 200, response.text
    media_type = response.headers["content-type"].partition(";")[0]
    replies = READERS[media_type](response) if media_type in READERS else [response.json()]
    assert replies
    for reply in replies:
        check(document, reply, operation["responses"]["200"]["content"], media_type)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/api/chat", "/infill"])
def test_error_fits_the_document(chat_server, document, path):
    response = chat_server.http.post(path, json={})
    assert response.status_code == 400
    check(document, response.json(), document["paths"][path]["post"]["responses"]["default"]["content"])


def test_every_schema_is_well_formed(document):
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
