"""No dialect presents half a call as complete, and each passes a reasoning budget on."""

import json
from functools import partial
from itertools import cycle, product

import pytest

from tests.backends.prompt.test_formats import one_name_for_each_format, stage_of, written
from tests.support.dialects import COLOUR, FRANCE, PAINT, events, job_in, lines

WRITTEN = '<tool_call>{"name": "paint", "arguments": {"colour": "red"}}'
CUTS = range(WRITTEN.index(' {"colour'), len(WRITTEN) - 1)


@pytest.fixture(scope="module")
def ask(dialects):
    dialects.add_scripted("speller", {"tokens": list(WRITTEN)})
    return lambda path, **body: dialects.http.post(path, json={"model": "speller"} | body)


def cut_chat(ask, cut, stream):
    fields = {"parallel_tool_calls": False, "stream": stream}
    response = ask("/v1/chat/completions", messages=FRANCE, tools=[PAINT], max_tokens=cut, **fields)
    chunks = events(response) if stream else [response.json()]
    assert [c["finish_reason"] for chunk in chunks for c in chunk["choices"]][-1] == "length"


def cut_response(ask, cut, stream):
    fields = {"tools": [{"type": "function", **PAINT["function"]}], "parallel_tool_calls": False}
    response = ask("/v1/responses", input="Hi", max_output_tokens=cut, stream=stream, **fields)
    body = events(response)[-1]["response"] if stream else response.json()
    assert {body["status"], *(item["status"] for item in body["output"])} == {"incomplete"}
    assert ask("/v1/responses", input="On", previous_response_id=body["id"]).status_code == 200


def cut_message(ask, cut, stream):
    response = ask(
        "/v1/messages",
        messages=FRANCE,
        tools=[{"name": "paint", "input_schema": COLOUR}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        max_tokens=cut,
        stream=stream,
    )
    assert (events(response)[-2]["delta"] if stream else response.json())["stop_reason"] == "max_tokens"


def cut_ollama_chat(ask, cut, stream):
    response = ask("/api/chat", messages=FRANCE, tools=[PAINT], options={"num_predict": cut}, stream=stream)
    chunks = lines(response) if stream else [response.json()]
    assert chunks[-1]["done_reason"] == "length"
    assert not any("tool_calls" in chunk["message"] for chunk in chunks)


DIALECTS = [cut_chat, cut_response, cut_message, cut_ollama_chat]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_every_dialect_says_that_a_call_was_cut(ask, stream):
    for cut, check in product(CUTS, DIALECTS):
        check(ask, cut, stream)


@pytest.mark.slow
@pytest.mark.download
def test_every_dialect_says_so_in_every_format(dialects, ask):
    """The dialects take turns at the cuts. The reader's own test has every cut of a longer call."""
    turns = cycle(product(DIALECTS, (False, True)))
    for index, name in enumerate(one_name_for_each_format()):
        reply, model = written(name, [("paint", {"colour": "red"})]), f"format{index}"
        # The request cannot turn thinking off in the same way in each dialect.
        template, reasoning = {"jinja": stage_of(name).spec.prompt.jinja.source}, {"disable": True}
        dialects.add_scripted(model, {"tokens": list(reply)}, template=template, reasoning=reasoning)
        ask_it = partial(ask, model=model)
        [choice] = ask_it("/v1/chat/completions", messages=FRANCE, tools=[PAINT]).json()["choices"]
        assert choice["finish_reason"] == "tool_calls", name
        cuts = range(max(1, reply.index("paint")), reply.rindex("red") + 4)
        for cut, (check, stream) in zip(cuts, turns, strict=False):
            check(ask_it, cut, stream)
        dialects.http.post(f"/admin/models/{model}/unload")


def test_a_call_that_stops_by_itself_is_not_blamed_on_the_context(dialects, ask):
    dialects.add_scripted("quitter", {"tokens": [WRITTEN[:-6]]})
    tools = [{"name": "paint", "input_schema": COLOUR}]
    body = ask("/v1/messages", model="quitter", messages=FRANCE, tools=tools, max_tokens=99).json()
    assert (body["stop_reason"], body["content"][0]["input"]) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"reasoning_budget": 7}),
        ("/v1/chat/completions", {"reasoning_budget_tokens": 7}),
        ("/v1/chat/completions", {"thinking_budget_tokens": 7}),
        ("/v1/chat/completions", {"reasoning": {"max_tokens": 7}}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 7}, "max_tokens": 9}),
        ("/v1/responses", {"reasoning_budget": 7, "input": "Hi"}),
        ("/api/chat", {"reasoning_budget": 7}),
    ],
)
def test_a_reasoning_budget_reaches_the_worker(ask, path, fields):
    body = ask(path, model="echo", messages=FRANCE, stream=False, **fields).json()
    texts = {
        "/v1/chat/completions": lambda: body["choices"][0]["message"]["content"],
        "/v1/messages": lambda: body["content"][0]["text"],
        "/v1/responses": lambda: body["output"][0]["content"][0]["text"],
        "/api/chat": lambda: body["message"]["content"],
    }
    assert job_in(texts[path]())["chat"]["reasoning_budget"] == 7
    assert "budget" not in json.dumps(body["llamayard"]["ignored"])
