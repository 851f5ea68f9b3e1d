"""Half an emoji is replaced, and the request is answered."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.http.body import parse_json

CUT = "cut \ud83d"
CHAT = [{"role": "user", "content": CUT}]
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": CUT})}}


@given(st.lists(st.sampled_from(["\\", "ud83d", "ude00", "\ud83d", "\ude00", "😀", "a", '"'])).map("".join))
def test_only_lone_halves_change(text):
    document = json.dumps({text: text})
    wanted = re.sub("[\ud800-\udfff]", "\ufffd", next(iter(json.loads(document))))
    assert parse_json(document.encode()) == {wanted: wanted}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": CHAT}),
        ("/v1/completions", {"prompt": CUT}),
        ("/v1/responses", {"input": CUT}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 9}),
        ("/api/chat", {"messages": CHAT, "stream": False}),
        ("/api/generate", {"prompt": CUT, "stream": False}),
        ("/completion", {"prompt": CUT}),
    ],
)
def test_every_dialect_answers(dialects, path, fields):
    response = dialects.http.post(path, content=json.dumps({"model": "echo", **fields}))
    assert r"cut \\ufffd" in response.raise_for_status().text


def test_the_arguments_of_a_past_call_are_mended_too(dialects):
    messages = [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    reply = dialects.chat("echo", messages).json()["choices"][0]["message"]["content"]
    [call] = json.loads(reply)["generate"]["chat"]["messages"][0]["tool_calls"]
    assert json.loads(call["arguments_json"]) == {"a": "cut \ufffd"}
