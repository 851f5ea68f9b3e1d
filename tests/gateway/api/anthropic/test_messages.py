"""Anthropic's Messages API on scripted workers."""

import json

import anthropic
import pytest
from pydantic import TypeAdapter

from tests.support.dialects import COLOUR, PICTURE, RECEIPT_KEYS, anthropic_client, events, job_in
from tests.support.server import HI

PAINT = {"name": "paint", "input_schema": COLOUR}
both_modes = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def messages(dialects):
    return anthropic_client(dialects).messages


def answer(messages, model, /, stream=False, **fields):
    request = {"model": model, "messages": HI, "max_tokens": 100, **fields}
    if not stream:
        return messages.create(**request)
    with messages.stream(**request) as reply:
        return reply.get_final_message()


def asked(messages, /, **fields):
    return job_in(answer(messages, "echo", **fields).content[0].text)


def post(server, model, **fields):
    return server.http.post(
        "/v1/messages", json={"model": model, "messages": HI, "max_tokens": 100, **fields}
    )


@pytest.mark.parametrize("model", ["hello", "thinker", "caller", "silent"])
def test_whole_and_streamed_replies_fit_the_official_types(dialects, model):
    whole = post(dialects, model, tools=[PAINT]).json()
    blocks = anthropic.types.Message.model_validate(whole).content
    response = post(dialects, model, tools=[PAINT], stream=True)
    stream = events(response)
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(stream)
    kinds = [event["type"] for event in stream]
    assert [line[7:] for line in response.text.splitlines() if line.startswith("event: ")] == kinds
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * len(blocks),
        *("message_delta", "message_stop"),
    ]
    assert whole["llamayard"].keys() == stream[-1]["llamayard"].keys() >= RECEIPT_KEYS


@both_modes
@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three four", "end_turn", None),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
        ({"stop_sequences": ["wo three"]}, "one t", "stop_sequence", "wo three"),
    ],
)
def test_stop_reasons(messages, stream, fields, text, reason, sequence):
    reply = answer(messages, "counting", stream, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


@both_modes
def test_thinking_and_usage(messages, stream):
    reply = answer(messages, "thinker", stream, thinking={"type": "adaptive"})
    assert (reply.content[0].thinking, reply.content[1].text) == ("Let me see", "Four")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (5, 5)


@both_modes
def test_tool_use(messages, stream):
    reply = answer(messages, "caller", stream, tools=[PAINT])
    text, *calls = reply.content
    assert (text.text, reply.stop_reason) == ("On it.", "tool_use")
    assert [(call.name, call.input["colour"]) for call in calls] == [("paint", "red"), ("paint", "blue")]


def test_conversation_reaches_the_worker(messages):
    thought = {"type": "thinking", "thinking": "Hm", "signature": ""}
    call = {"type": "tool_use", "id": "t1", "name": "paint", "input": {"colour": "red"}}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
    conversation = [
        *HI,
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "ok"}, picture]},
        {"role": "assistant", "content": "It is"},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: a=1", "Be", "brief")]
    chat = asked(messages, messages=conversation, system=system)["chat"]
    past = {"id": "t1", "name": "paint", "arguments_json": '{"colour": "red"}'}
    assert chat["messages"] == [
        {"role": "system", "parts": [{"text": "Be\n\nbrief"}]},
        {"role": "user", "parts": [{"text": "Hi"}]},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "t1", "parts": [{"text": "ok"}]},
        {"role": "user", "parts": [{"image": PICTURE}]},
        {"role": "assistant", "parts": [{"text": "It is"}]},
    ]
    assert (chat["continue_last"], chat["think"]) == (True, False)


def test_output_format_reaches_the_worker(messages):
    job = asked(messages, output_config={"format": {"type": "json_schema", "schema": COLOUR}})
    assert json.loads(job["constraint"]["json_schema"]) == COLOUR


def test_fields_without_effect_are_listed(dialects):
    fields = {
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "u1"},
    }
    assert set(post(dialects, "hello", **fields).json()["llamayard"]["ignored"]) == {
        *("system[].cache_control", "tools[type=web_search_20250305]", "metadata")
    }


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "messages[0].content[0]"),
        ({"tools": [PAINT], "tool_choice": {"type": "tool", "name": "wash"}}, "'wash'"),
    ],
)
def test_bad_request_has_anthropics_shape(dialects, fields, words):
    response = post(dialects, "hello", stream=True, **fields)
    reply = response.json()
    assert (response.status_code, reply["type"]) == (400, "error")
    assert reply["error"]["type"] == "invalid_request_error"
    assert words in reply["error"]["message"]


def test_unknown_model(messages):
    with pytest.raises(anthropic.NotFoundError) as raised:
        answer(messages, "absent")
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_crash_in_a_stream_raises_in_the_client(messages, dying):
    with pytest.raises(anthropic.APIStatusError, match="Crash report"):
        answer(messages, dying, stream=True)


def test_a_missing_route_has_anthropics_shape(messages):
    with pytest.raises(anthropic.NotFoundError) as raised:
        messages.batches.list()
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")
