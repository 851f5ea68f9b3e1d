"""No dialect presents half a call as complete, and each passes a reasoning budget on."""

import json

import pytest

from tests.support.dialects import COLOUR, FRANCE, PAINT, events, job_in, lines

WRITTEN = '<tool_call>{"name": "paint", "arguments": {"colour": "red"}}'
CUTS = range(WRITTEN.index(' {"colour'), len(WRITTEN) - 1)


@pytest.fixture(scope="module")
def ask(dialects):
    dialects.add_scripted("speller", {"tokens": list(WRITTEN)})
    return lambda path, **body: dialects.http.post(path, json={"model": "speller"} | body)


@pytest.mark.parametrize("stream", [False, True])
def test_every_dialect_says_that_a_call_was_cut(ask, stream):
    for cut in CUTS:
        one_call = {"parallel_tool_calls": False, "stream": stream}
        response = ask("/v1/chat/completions", messages=FRANCE, tools=[PAINT], max_tokens=cut, **one_call)
        chunks = events(response) if stream else [response.json()]
        assert [c["finish_reason"] for chunk in chunks for c in chunk["choices"]][-1] == "length"

        tools = [{"type": "function", **PAINT["function"]}]
        response = ask("/v1/responses", input="Hi", tools=tools, max_output_tokens=cut, **one_call)
        body = events(response)[-1]["response"] if stream else response.json()
        assert {body["status"], *(item["status"] for item in body["output"])} == {"incomplete"}
        assert ask("/v1/responses", input="On", previous_response_id=body["id"]).status_code == 200

        response = ask(
            "/v1/messages",
            messages=FRANCE,
            tools=[{"name": "paint", "input_schema": COLOUR}],
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
            max_tokens=cut,
            stream=stream,
        )
        assert (events(response)[-2]["delta"] if stream else response.json())["stop_reason"] == "max_tokens"

        response = ask(
            "/api/chat", messages=FRANCE, tools=[PAINT], options={"num_predict": cut}, stream=stream
        )
        chunks = lines(response) if stream else [response.json()]
        assert chunks[-1]["done_reason"] == "length"
        assert not any("tool_calls" in chunk["message"] for chunk in chunks)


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
