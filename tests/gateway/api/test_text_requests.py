"""What the text dialects share: pictures, large requests, and a clear answer to any odd value."""

import base64
import copy
import random

import pytest

from tests.support.dialects import COLOUR, PAINT, PICTURE, job_in, refusal
from tests.support.server import HI

DATA_URL = f"data:image/png;base64,{PICTURE}"
CALL = {"name": "paint", "arguments": "{}"}
REQUESTS = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": DATA_URL}}]},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
        ],
        "tools": [PAINT],
        "tool_choice": {"type": "function", "function": {"name": "paint"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": COLOUR}},
        "chat_template_kwargs": {"enable_thinking": False, "mood": 1},
        "n": 1,
        "seed": 1,
        "stop": ["x"],
        "logit_bias": {"1": 1},
        "metadata": {"a": "b"},
        "top_k": 1,
    },
    "/v1/completions": {"prompt": [[1], "a"], "max_tokens": 1, "logprobs": 1, "suffix": "", "n_keep": 1},
    "/v1/responses": {
        "input": [*HI, {"type": "function_call", **CALL}, {"type": "function_call_output", "output": "ok"}],
        "tools": [{"type": "function", **PAINT["function"]}],
        "text": {"format": {"type": "json_schema", "schema": COLOUR}},
        "instructions": "x",
        "reasoning": {"effort": "low"},
        "max_output_tokens": 9,
        "include": ["x"],
    },
    "/v1/messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "paint", "input": {}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "content": [{"type": "text", "text": "ok"}]}],
            },
        ],
        "tools": [{"name": "paint", "input_schema": COLOUR}],
        "tool_choice": {"type": "any"},
        "system": "x",
        "max_tokens": 9,
        "stop_sequences": ["x"],
    },
    "/api/chat": {
        "messages": [{"role": "user", "images": [PICTURE], "tool_calls": [{"function": CALL}]}],
        "options": {"num_predict": 9, "num_ctx": 9, "seed": 1, "num_keep": 1, "temperature": 1},
        "tools": [PAINT],
        "format": COLOUR,
        "think": "low",
        "truncate": True,
    },
    "/completion": {
        "prompt": [[1, "a"], {"prompt_string": "a"}],
        "logit_bias": [[1, 1], ["a", False]],
        "samplers": ["top_k"],
        "response_fields": ["content"],
        "json_schema": COLOUR,
        **dict.fromkeys(("n_predict", "n_cmpl", "n_indent", "n_keep", "t_max_predict_ms", "seed"), 2),
    },
    "/api/generate": {"prompt": "a", "system": "x", "context": [1], "images": [PICTURE], "raw": False},
}
ODD_VALUES = [None, True, -1, 0.5, 2**31, 10**30, 1e308, "", "\0", "é" * 300, [], [None], [[]], {}, {"": {}}]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.slow
def test_odd_values_are_served_or_refused_but_never_a_server_error(dialects, path):
    chance = random.Random(path)
    assert dialects.http.post(path, json={"model": "hello", **REQUESTS[path]}).status_code == 200
    for _ in range(100):
        body = copy.deepcopy(REQUESTS[path]) | {"stream": False}
        container, key = chance.choice(list(places(body)))
        container[key] = chance.choice(ODD_VALUES)
        response = dialects.http.post(path, json={"model": "hello", **body})
        assert response.status_code in (200, 400), (body, response.text)


def picture_in(server, url):
    content = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    reply = server.chat("echo", [{"role": "user", "content": content}]).raise_for_status().json()
    _, part = job_in(reply["choices"][0]["message"]["content"])["chat"]["messages"][0]["parts"]
    return base64.b64decode(part["image"])


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_base64_as_any_encoder_writes_it(dialects, encode):
    data = bytes(range(256))
    assert picture_in(dialects, "DATA:image/png;BASE64," + encode(data).decode().rstrip("=")) == data


def test_web_picture_is_fetched_where_the_operator_allows_it(dialects, serve):
    server = serve(ALLOW_IMAGE_URLS="true", ALLOWED_FETCH_HOSTS=f"127.0.0.1:{dialects.port}")
    server.add_scripted("echo", {"echo": True})
    url = f"{dialects.url}/static/icon.svg"
    assert picture_in(server, url) == dialects.http.get(url).content


def test_large_request_is_translated_like_a_small_one(dialects):
    messages = [{"role": "user", "content": "a" * 300_000, "mood": 1}]
    assert dialects.chat("hello", messages).json()["llamayard"]["ignored"] == ["messages[].mood"]
    assert refusal(dialects.chat("hello", messages, tool_choice="required"))["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "max_tokens"),
        ("/v1/chat/completions", "max_completion_tokens"),
        ("/v1/completions", "max_tokens"),
        ("/v1/edits", "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/v1/messages", "max_tokens"),
    ],
)
def test_minus_one_token_means_no_limit(dialects, path, name):
    given = {
        "/v1/completions": {"prompt": "a"},
        "/v1/edits": {"instruction": "a"},
        "/v1/responses": {"input": "a"},
    }
    body = {"model": "echo", **given.get(path, {"messages": HI})}
    assert f'max_tokens\\": {2**31 - 1}' in dialects.http.post(path, json=body | {name: -1}).text
    refused = dialects.http.post(path, json=body | {name: -2})
    assert refused.status_code == 400
    assert name in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/completions", {"prompt": [12, 34, "pear"]}, "prompt[2]"),
        ("/v1/completions", {"prompt": [12, -1]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [12, [34]]}, "prompt[1]"),
        ("/v1/completions", {"prompt": ["pear", "fig", 12]}, "prompt[2]"),
        ("/v1/completions", {"prompt": [[12], [34, "pear"]]}, "prompt[1][1]"),
        ("/v1/edits", {"instruction": "a", "input": [12, 34, "pear"]}, "input[2]"),
        ("/v1/embeddings", {"input": [12, 34, "pear"]}, "input[2]"),
        ("/v1/detokenize", {"tokens": [12, 34, "pear"]}, "tokens[2]"),
        ("/v1/chat/completions", {"messages": HI, "stop": ["a", 1]}, "stop[1]"),
        (
            "/v1/chat/completions",
            {"messages": HI, "tool_choice": {"type": "allowed_tools"}},
            "tool_choice.allowed_tools",
        ),
        ("/v1/responses", {"tool_choice": {"type": "allowed_tools", "mode": "all"}}, "tool_choice.mode"),
        ("/v1/responses", {"tool_choice": {"type": "function"}}, "tool_choice.name"),
    ],
)
def test_error_in_a_list_or_union_names_the_value_at_fault(dialects, path, fields, param):
    assert refusal(dialects.http.post(path, json={"model": "hello", **fields}))["param"] == param
