"""Scripted models, official clients and stream readers for the tests of the text dialects."""

import base64
import json
from typing import Literal

import ollama
from pydantic import BaseModel, Field

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
WASH = {"type": "function", "function": {"name": "wash"}}
PICTURE = base64.b64encode(b"\x89PNG picture").decode()
RECEIPT_KEYS = {
    *("request_id", "device", "queue_ms", "load_ms", "prefill_ms", "decode_ms"),
    *("cached_tokens", "trimmed_tokens", "ignored"),
}


class Paint(BaseModel):
    colour: Literal["red", "blue"]


class Order(BaseModel):
    paint: Paint
    litres: int = Field(ge=1, le=9)


def _call(colour):
    return [
        "<tool_call>\n",
        '{"name": "paint", "arguments": {"col',
        'our": "',
        colour,
        '"}}',
        "\n</tool_call>",
    ]


SCRIPTS = {
    "hello": {},
    "echo": {"echo": True},
    "counting": {"tokens": ["one", " two", " thr", "ee", " four"]},
    "bytes": {"tokens": [[byte] for byte in "🦙é\u2028漢\x85".encode()]},
    "thinker": {"tokens": ["<think>", "Let me", " see", "</think>", "Four"]},
    "caller": {"tokens": ["On it.", *_call("red"), "\n", *_call("blue")]},
    "silent": {"tokens": []},
}
DYING = {"repeat": 5, "exit_after": 2}


def ollama_client(server):
    return ollama.Client(host=server.url, timeout=240, trust_env=False)


def anthropic_client(server):
    # The import takes seconds, which a run that does not use this client should not wait for.
    import anthropic

    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=240)


def events(response):
    """The objects of a server-sent event stream, without OpenAI's end marker."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def lines(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def job_in(echoed):
    """What the `echo` model's worker was asked, from the text of its reply."""
    return json.loads(echoed)["generate"]


def refusal(response, status=400):
    """The error of a reply in OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
