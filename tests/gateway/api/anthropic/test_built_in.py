"""The tools that Anthropic defines, through its own client."""

import json

import pytest

from tests.support.dialects import anthropic_client, job_in
from tests.support.server import HI

SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def asked(server, **fields):
    reply = anthropic_client(server).messages.create(model="echo", max_tokens=99, messages=HI, **fields)
    return job_in(reply.content[0].text)["chat"], reply.llamayard["ignored"]


@pytest.mark.parametrize(
    ("kind", "name", "has", "lacks"),
    [
        ("bash_20250124", "bash", "restart", "path"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit", "insert_text"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text", "undo_edit"),
        ("memory_20250818", "memory", "new_path", "undo_edit"),
    ],
)
def test_a_tool_that_the_client_runs_is_described(dialects, kind, name, has, lacks):
    chat, ignored = asked(dialects, tools=[{"type": kind, "name": name}])
    (tool,) = chat["tools"]
    assert (tool["name"], ignored) == (name, [])
    for text in (tool["description"], tool["parameters_json"]):
        assert has in text
        assert lacks not in text


def test_a_call_comes_back_as_tool_use(dialects):
    call = json.dumps({"name": "bash", "arguments": {"command": "ls"}})
    dialects.add_scripted("shell-user", {"tokens": ["<tool_call>\n", call, "\n</tool_call>"]})
    tools = [{"type": "bash_20250124", "name": "bash"}]
    reply = anthropic_client(dialects).messages.create(
        model="shell-user", max_tokens=99, messages=HI, tools=tools
    )
    assert [(block.name, block.input) for block in reply.content] == [("bash", {"command": "ls"})]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "web_search"}])
def test_a_choice_of_a_hosted_tool_is_ignored(dialects, choice):
    _, ignored = asked(dialects, tools=[SEARCH], tool_choice=choice)
    assert ignored == ["tools[type=web_search_20250305]", "tool_choice"]
