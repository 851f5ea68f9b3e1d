"""Every tool, item, part and block that the official clients can send is accepted."""

import collections.abc
import types
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam
from typing_extensions import get_type_hints, is_typeddict

from tests.support.dialects import PICTURE, job_in
from tests.support.server import HI

DATA_URL = f"data:image/png;base64,{PICTURE}"
STRINGS = {"image_url": DATA_URL, "url": DATA_URL, "data": PICTURE, "arguments": "{}"}
SCALARS = {bool: True, int: 1, float: 1.0}


def samples(kind, name="", depth=0):
    """Values of a type with every field set, so many that each branch of each union is in one."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        if depth > 4:
            return []
        fields = {key: samples(hint, key, depth + 1) for key, hint in get_type_hints(kind).items()}
        fields = {key: values for key, values in fields.items() if values}
        count = max(map(len, fields.values()), default=1)
        return [{key: values[i % len(values)] for key, values in fields.items()} for i in range(count)]
    if origin in (typing.Union, types.UnionType):
        return [value for branch in arguments for value in samples(branch, name, depth)]
    if origin is typing.Literal:
        return list(arguments[: None if name == "role" else 1])
    if origin is typing.Annotated:
        return samples(arguments[0], name, depth)
    if origin is dict or kind is object:
        return [{}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in samples(arguments[0], name, depth)]
    if kind is str:
        return [STRINGS.get(name, f"some-{name}")]
    return [SCALARS[kind]] if kind in SCALARS else []


def in_a_message(block):
    is_reply = block["type"] in ("tool_use", "thinking", "redacted_thinking") or "_tool_" in block["type"]
    return {"messages": [*HI, {"role": "assistant" if is_reply else "user", "content": [block]}, *HI]}


UNIONS = {
    "items": ("/v1/responses", ResponseInputItemParam, lambda item: {"input": [item, *HI]}),
    "response tools": ("/v1/responses", ToolParam, lambda tool: {"input": "Hi", "tools": [tool]}),
    "messages": ("/v1/chat/completions", ChatCompletionMessageParam, lambda one: {"messages": [one, *HI]}),
    "chat tools": (
        "/v1/chat/completions",
        ChatCompletionToolUnionParam,
        lambda t: {"messages": HI, "tools": [t]},
    ),
    "blocks": ("/v1/messages", BetaContentBlockParam, in_a_message),
    "anthropic tools": ("/v1/messages", BetaToolUnionParam, lambda tool: {"messages": HI, "tools": [tool]}),
}


@pytest.mark.parametrize("name", UNIONS)
@pytest.mark.slow
def test_no_member_of_a_vendors_union_is_refused(dialects, name):
    path, union, place = UNIONS[name]
    # A reference must name a stored item, and has tests of its own.
    values = [value for value in samples(union) if value.get("type") != "item_reference"]
    assert len(values) >= len(typing.get_args(union))
    refused = {}
    for value in values:
        response = dialects.http.post(path, json={"model": "hello", "max_tokens": 1, **place(value)})
        if response.status_code != 200:
            refused[response.json()["error"]["message"]] = value
    assert not refused


def responded(server, *items):
    reply = server.openai.responses.create(model="echo", input=[*HI, *items])
    return job_in(reply.output_text)["chat"]["messages"][1:], reply.llamayard["ignored"]


def messaged(server, *messages):
    body = {"model": "echo", "max_tokens": 1, "messages": [*HI, *messages]}
    reply = server.http.post("/v1/messages", json=body).raise_for_status().json()
    return job_in(reply["content"][0]["text"])["chat"]["messages"], reply["llamayard"]["ignored"]


def text_of(message):
    return "".join(part["text"] for part in message["parts"])


def test_type_of_the_future_may_reuse_any_field_name(dialects):
    odd = {"type": "hologram", "id": 1, "name": [], "role": 2, "source": None, "input": 3}
    assert responded(dialects, odd) == ([], ["input[type=hologram]"])
    (message,), ignored = responded(dialects, {"role": "user", "content": [odd]})
    assert ("hologram" in text_of(message), ignored) == (True, ["input[].content[type=hologram]"])
    assert messaged(dialects, {"role": "user", "content": [odd]})[1] == ["messages[].content[type=hologram]"]
    reply = dialects.chat("hello", [{"role": "user", "content": [odd]}], tools=[odd]).json()
    assert reply["llamayard"]["ignored"] == ["tools[type=hologram]", "messages[].content[type=hologram]"]
    body = {"model": "hello", "messages": HI, "tools": [odd], "stream": False}
    assert dialects.http.post("/api/chat", json=body).json()["llamayard"]["ignored"] == [
        "tools[type=hologram]"
    ]


def test_text_in_a_responses_history_reaches_the_model(dialects):
    outcome = {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    messages, ignored = responded(
        dialects,
        {"type": "reasoning", "summary": [], "encrypted_content": "secret"},
        {"type": "compaction", "encrypted_content": "secret"},
        {"type": "file_search_call", "id": "fs", "queries": ["pear"], "results": [{"text": "Pears ripen."}]},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [outcome]},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Done."}]},
    )
    assert [message["role"] for message in messages] == ["assistant", "tool", "assistant", "tool", "user"]
    assert [message["tool_calls"] for message in messages[:3:2]] == [
        [{"id": "fs", "name": "file_search", "arguments_json": '{"queries": ["pear"]}'}],
        [{"id": "c", "name": "shell", "arguments_json": '{"commands": ["ls"]}'}],
    ]
    texts = [text_of(messages[index]) for index in (1, 3, 4)]
    assert texts == ["Pears ripen.", "stdout: a.txt\nexit_code: 0", "[agent_message]\nDone."]
    assert ignored == ["input[].encrypted_content", "input[type=compaction]"]


def test_text_in_anthropics_blocks_reaches_the_model(dialects):
    text = [{"type": "text", "text": "Pears ripen."}]
    found = {"type": "web_search_result", "title": "Figs", "encrypted_content": "secret"}
    searched = [
        {"type": "compaction", "content": "We spoke of fruit."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "fig"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        *text,
    ]
    given = [
        {"type": "search_result", "title": "Pears", "source": "orchard", "content": text},
        {"type": "document", "title": "Notes", "source": {"type": "content", "content": text}},
    ]
    messages, ignored = messaged(
        dialects, {"role": "assistant", "content": searched}, {"role": "user", "content": given}
    )
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert text_of(messages[0]) == "A summary of the conversation so far:\nWe spoke of fruit."
    assert (messages[1]["tool_calls"][0]["id"], messages[2]["tool_call_id"]) == ("s", "s")
    assert text_of(messages[2]).startswith("title: Figs\n[Some data was left out")
    assert text_of(messages[4]) == "title: Pears\nsource: orchard\nPears ripen.\n\nNotes\n\nPears ripen."
    assert ignored == ["messages[].content[type=web_search_tool_result]"]


@pytest.mark.parametrize("thought", ["Hm", [{"type": "text", "text": "Hm"}]])
def test_a_thinking_part_of_a_chat_is_reasoning(dialects, thought):
    content = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Yes"}]
    reply = dialects.chat("echo", [*HI, {"role": "assistant", "content": content}, *HI]).json()
    answer = job_in(reply["choices"][0]["message"]["content"])["chat"]["messages"][1]
    assert (answer["reasoning"], text_of(answer), reply["llamayard"]["ignored"]) == ("Hm", "Yes", [])


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/responses", {"input": HI}), ("/v1/chat/completions", {"messages": HI})]
)
def test_a_required_call_of_only_hosted_tools_is_ignored(dialects, path, fields):
    body = {"model": "hello", "tools": [{"type": "web_search"}], "tool_choice": "required", **fields}
    reply = dialects.http.post(path, json=body).raise_for_status().json()
    assert reply["llamayard"]["ignored"] == ["tools[type=web_search]", "tool_choice"]
