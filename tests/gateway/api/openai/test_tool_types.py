"""Custom, namespaced and built-in tools: what the model is offered, and the shape that calls come back in."""

import json
import random

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.api.openai.custom_tools import InputReader, input_of
from tests.support.dialects import events, job_in, refusal
from tests.support.server import HI

PATCH = '*** Begin\n+"🦙"\\\n'
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", **GRAMMAR}}
FIND = {"type": "function", "name": "find"}
MAIL = {
    "type": "namespace",
    "name": "mail",
    "description": "Letters",
    "tools": [FIND, FIND | {"name": "send"}],
}
SEARCH = {"type": "tool_search", "execution": "client"}
TOOLS = [MAIL, FIND, EDIT, SEARCH, *({"type": kind} for kind in ("local_shell", "shell", "apply_patch"))]
DELETE = {"type": "delete_file", "path": "a"}
# What the model calls, and the item that the client gets.
CALLS = [
    ("edit", {"input": PATCH}, {"type": "custom_tool_call", "name": "edit", "input": PATCH}),
    ("find", {}, {"type": "function_call", "name": "find", "arguments": "{}"}),
    ("mail__find", {}, {"type": "function_call", "name": "find", "namespace": "mail", "arguments": "{}"}),
    ("send", {}, {"type": "function_call", "name": "send", "namespace": "mail", "arguments": "{}"}),
    ("shell", {"commands": ["ls"]}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
    ("apply_patch", DELETE, {"type": "apply_patch_call", "operation": DELETE | {"diff": ""}}),
    (
        "local_shell",
        {"command": ["ls"]},
        {"type": "local_shell_call", "action": {"type": "exec", "env": {}, "command": ["ls"]}},
    ),
    (
        "tool_search",
        {"query": "a"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "a"}},
    ),
]


def script(calls):
    written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments, *_ in calls)
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    return {"tokens": [text[start : start + 5] for start in range(0, len(text), 5)]}


@pytest.fixture(scope="module")
def server(dialects):
    dialects.add_scripted("agent", script(CALLS))
    dialects.add_scripted("editor", script(CALLS[:2]))
    return dialects


def respond(server, model, **fields):
    return server.http.post("/v1/responses", json={"model": model, "input": "Hi", "tools": TOOLS, **fields})


def asked(server, **fields):
    reply = respond(server, "echo", **fields).raise_for_status().json()
    return job_in(reply["output"][0]["content"][0]["text"])["chat"]


def names(chat):
    return [tool["name"] for tool in chat["tools"]]


def shapes(output):
    return [{key: item[key] for key in item.keys() - {"id", "call_id", "status"}} for item in output]


def test_calls_come_back_as_their_tools_were_declared(server):
    whole = respond(server, "agent").json()
    assert shapes(whole["output"]) == [item for *_, item in CALLS]
    assert (whole["tools"], whole["llamayard"]["ignored"]) == (TOOLS, ["tools[].format"])
    stream = events(respond(server, "agent", stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream[2:-1])
    Response.model_validate(whole | {"tools": []})
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    added, done = (
        [e["item"] for e in stream if e["type"].endswith(f"item.{end}")] for end in ("added", "done")
    )
    assert [(item["id"], item["type"]) for item in added] == [(item["id"], item["type"]) for item in done]
    assert shapes(done) == shapes(whole["output"])
    *deltas, last = [event for event in stream if "custom_tool_call_input" in event["type"]]
    assert "".join(event["delta"] for event in deltas) == last["input"] == PATCH


def test_model_reads_its_calls_as_it_wrote_them(server):
    with server.openai.responses.stream(model="agent", input="Hi", tools=TOOLS) as stream:
        first = stream.get_final_response()
    sent_back = respond(server, "agent").json()["output"]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for fields in ({"previous_response_id": first.id}, {"input": HI + sent_back}, {"input": HI + references}):
        calls = asked(server, **fields)["messages"][1]["tool_calls"]
        assert [(call["name"], json.loads(call["arguments_json"])) for call in calls] == [
            c[:2] for c in CALLS
        ]


def test_tools_are_offered_as_functions(server):
    tools = {tool["name"]: tool for tool in asked(server)["tools"]}
    assert sorted(tools) == sorted(name for name, *_ in CALLS)
    assert tools["mail__find"]["description"].startswith("[mail: Letters]")
    assert GRAMMAR["definition"] in tools["edit"]["description"]
    clashing = [MAIL, FIND, FIND | {"name": "mail__find"}, EDIT | {"name": "find"}]
    assert names(asked(server, tools=clashing)) == [
        "mail__find_2",
        "send",
        "find",
        "mail__find",
        "custom__find",
    ]
    assert refusal(respond(server, "echo", tools=[FIND, FIND]))["param"] == "tools"


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        (FIND, "find"),
        (FIND | {"namespace": "mail"}, "mail__find"),
        (FIND | {"name": "send"}, "send"),
        ({"type": "custom", "name": "edit"}, "edit"),
        ({"type": "apply_patch"}, "apply_patch"),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "shell"}, {"type": "mcp"}]},
            "shell",
        ),
    ],
)
def test_tool_choice_names_a_tool_as_it_was_declared(server, choice, name):
    assert asked(server, tool_choice=choice)["forced_tool"] == name


def test_choice_of_a_hosted_tool_is_reported(server):
    reply = respond(
        server, "hello", tools=[{"type": "web_search"}], tool_choice={"type": "web_search"}
    ).json()
    assert reply["llamayard"]["ignored"] == ["tools[type=web_search]", "tool_choice"]


def test_tools_that_items_bring_last_through_later_turns(server):
    tools = [SEARCH, FIND | {"defer_loading": True}]
    assert names(asked(server, tools=tools)) == ["tool_search"]
    assert names(asked(server, tools=tools[1:])) == ["find"]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [EDIT]},
        *HI,
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "mail"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [MAIL]},
    ]
    first = respond(server, "hello", tools=tools, input=items).json()
    for fields in ({"input": items}, {"previous_response_id": first["id"]}):
        chat = asked(server, tools=tools, **fields)
        assert names(chat) == ["tool_search", "edit", "mail__find", "send"]
        # The list of tools starts the prompt, so what a search finds is described in its result.
        assert [tool["name"] for tool in chat["tools"] if tool.get("deferred")] == ["mail__find", "send"]
        assert "[mail: Letters]" in chat["messages"][2]["parts"][0]["text"]


def test_custom_tool_in_a_chat_completion(server):
    custom = {"name": "edit", "format": {"type": "grammar", "grammar": GRAMMAR}}
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": {"name": "find"}}]
    message = ChatCompletion.model_validate(server.chat("editor", tools=tools).json()).choices[0].message
    assert (message.tool_calls[0].custom.input, message.tool_calls[1].function.name) == (PATCH, "find")
    chunks = events(server.chat("editor", tools=tools, stream=True))
    pieces = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (pieces[0]["type"], pieces[0]["custom"]["name"]) == ("custom", "edit")
    assert "".join(call["custom"]["input"] for call in pieces if call["index"] == 0) == PATCH
    choice = {"type": "custom", "custom": {"name": "edit"}}
    reply = server.chat("echo", [*HI, message.model_dump()], tools=tools, tool_choice=choice).json()
    chat = job_in(reply["choices"][0]["message"]["content"])["chat"]
    assert json.loads(chat["messages"][1]["tool_calls"][0]["arguments_json"]) == {"input": PATCH}
    assert chat["forced_tool"] == "edit"


def test_input_is_the_same_however_it_is_split_or_cut():
    chance = random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices('a"\\\n\té🦙u{}', k=chance.randrange(12)))
        arguments = json.dumps({"input": text}, ensure_ascii=chance.random() < 0.5)
        reader = InputReader()
        assert "".join(map(reader.feed, arguments)) + reader.finish() == input_of(arguments) == text
        assert text.startswith(input_of(arguments[: chance.randrange(len(arguments))]))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"a": 1}', '{"a": 1}'),
        ('{"input": "a\\ud83eb"}', "a\ufffdb"),
    ],
)
def test_input_of_a_model_that_strays_from_the_schema(arguments, text):
    assert input_of(arguments) == text


def test_built_in_call_that_lacks_an_argument_is_a_function_call(server):
    server.add_scripted("careless", script([("apply_patch", {"path": "a"})]))
    (item,) = respond(server, "careless").json()["output"]
    assert (item["type"], item["name"], item["arguments"]) == (
        "function_call",
        "apply_patch",
        '{"path": "a"}',
    )
