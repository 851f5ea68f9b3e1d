"""Tools with `defer_loading`, from the request to the prompt and the reply."""

from backends.prompt import render_text
from gateway.api.anthropic.request import CountRequest
from tests.backends.prompt.support import read, spec

MODEL = spec("{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}")
SEARCH = {"name": "search", "description": "Finds tools"}
PAINT = {"name": "paint", "description": "Paints a wall", "defer_loading": True}
SAND = {"name": "sand", "description": "Sands a wall", "defer_loading": True}
ASK = {"role": "user", "content": "Make it blue"}


def step(name, *content):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": name, "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": list(content)}]},
    ]


LOAD = step("search", {"type": "tool_reference", "tool_name": "paint"})


def job(messages, tools, **fields):
    return CountRequest.model_validate({"messages": messages, "tools": tools, **fields}).job(None)


def listed(request):
    return [tool.name for tool in request.chat.tools if not tool.deferred]


def test_a_loaded_tool_is_described_once_where_it_was_loaded_and_can_be_called():
    before = render_text(MODEL, job([ASK], [SAND, SEARCH]))
    request = job([ASK, *LOAD, *LOAD], [PAINT, SAND, SEARCH])
    after = render_text(MODEL, request)
    assert after.startswith(before)
    assert (after.count("Paints a wall"), after.count("Sands a wall")) == (1, 0)
    assert [tool.name for tool in request.chat.tools] == ["paint", "search"]
    assert read(MODEL, request, '{"name": "paint", "parameters": {}}').calls == [("paint", {})]


def test_a_deferred_tool_is_listed_if_nothing_else_would_describe_it():
    assert listed(job([ASK], [PAINT, SAND])) == ["paint", "sand"]
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert listed(job([ASK], [hosted, SEARCH, PAINT])) == ["search", "paint"]
    assert listed(job([ASK, *step("sand")], [SEARCH, PAINT, SAND])) == ["search", "sand"]
    forced = {"type": "tool", "name": "paint"}
    assert listed(job([ASK], [SEARCH, PAINT, SAND], tool_choice=forced)) == ["search", "paint"]
