"""/v1/responses on scripted workers."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.api.openai.responses.store import ResponseStore, Stored
from gateway.errors import YardError
from tests.support.dialects import COLOUR, PICTURE, RECEIPT_KEYS, events, job_in, refusal

PAINT = {"type": "function", "name": "paint", "parameters": COLOUR}


def respond(server, model, **fields):
    return server.http.post("/v1/responses", json={"model": model, "input": "Hi", **fields})


def asked(server, **fields):
    return job_in(server.openai.responses.create(model="echo", **fields).output_text)


def said(role, text):
    return {"role": role, "parts": [{"text": text}]}


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("hello", ["message"]),
        ("thinker", ["reasoning", "message"]),
        ("caller", ["message", "function_call", "function_call"]),
        ("silent", []),
    ],
)
def test_whole_and_streamed_replies_fit_the_official_types(dialects, model, kinds):
    whole = respond(dialects, model, tools=[PAINT]).json()
    assert [item.type for item in Response.model_validate(whole).output] == kinds
    assert (whole["status"], whole["usage"]["input_tokens"]) == ("completed", 5)
    assert whole["llamayard"].keys() >= RECEIPT_KEYS
    stream = events(respond(dialects, model, tools=[PAINT], stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]
    assert [item["type"] for item in done] == kinds
    assert stream[-1]["llamayard"].keys() >= RECEIPT_KEYS


def test_stream_helper_builds_text_and_calls(dialects):
    with dialects.openai.responses.stream(model="caller", input="Hi", tools=[PAINT]) as stream:
        snapshots = {e.output_index: e.snapshot for e in stream if e.type.endswith(".delta")}
        final = stream.get_final_response()
    assert snapshots[0] == final.output_text == "On it."
    assert [json.loads(snapshots[index])["colour"] for index in (1, 2)] == ["red", "blue"]
    assert [call.arguments for call in final.output[1:]] == [snapshots[1], snapshots[2]]


def test_cut_off_response_is_incomplete(dialects):
    last = events(respond(dialects, "counting", max_output_tokens=2, stream=True))[-1]
    response = last["response"]
    assert (last["type"], response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_crash_in_a_stream_raises_in_the_client(dialects, dying):
    kinds = []
    with pytest.raises(openai.APIError) as raised:
        for event in dialects.openai.responses.create(model=dying, input="Hi", stream=True):
            kinds.append(event.type)
    assert (raised.value.code, kinds[-1]) == ("worker_crashed", "response.failed")


def test_previous_response_carries_the_turns_but_not_the_instructions(dialects):
    create = dialects.openai.responses.create
    first = create(model="hello", input="One", instructions="Old")
    second = create(model="counting", input="Two", previous_response_id=first.id, max_output_tokens=1)
    job = asked(dialects, input="Three", instructions="New", previous_response_id=second.id)
    assert job["chat"]["messages"] == [
        said("system", "New"),
        *(said("user", "One"), said("assistant", "Hello there")),
        *(said("user", "Two"), said("assistant", "one")),
        said("user", "Three"),
    ]


def test_output_sent_back_equals_a_stored_one(dialects):
    first = dialects.openai.responses.create(model="caller", input="Hi", tools=[PAINT])
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in first.output[1:]
    ]
    stored = asked(dialects, input=results, previous_response_id=first.id)["chat"]["messages"]
    assert [message["role"] for message in stored] == ["user", "assistant", "tool", "tool"]
    assert [call["id"] for call in stored[1]["tool_calls"]] == [m["tool_call_id"] for m in stored[2:]]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in (first.output, references):
        job = asked(dialects, input=[{"role": "user", "content": "Hi"}, *items, *results])
        assert job["chat"]["messages"] == stored


def test_fetch_and_delete(dialects):
    responses = dialects.openai.responses
    created = responses.create(model="hello", input="Hi")
    assert responses.retrieve(created.id) == created
    responses.delete(created.id)
    for gone in (created, responses.create(model="hello", input="Hi", store=False)):
        error = refusal(respond(dialects, "hello", previous_response_id=gone.id), 404)
        assert error["param"] == "previous_response_id"
        assert "1000" in error["message"]


def test_callers_do_not_share_responses(serve):
    server = serve(API_KEY="one,two")
    server.add_scripted("hello")
    one, two = (server.openai.with_options(api_key=key).responses for key in ("one", "two"))
    created = one.create(model="hello", input="Hi")
    with pytest.raises(openai.NotFoundError):
        two.retrieve(created.id)
    assert one.retrieve(created.id).output_text == "Hello there"


def test_store_drops_the_least_recently_used_by_count_and_by_size():
    store = ResponseStore(max_responses=2, max_bytes=10)
    small = Stored(b"1", b"2")
    store.put("", "a", small)
    store.put("", "b", small)
    store.get("", "a")
    store.put("", "c", small)
    with pytest.raises(YardError):
        store.get("", "b")
    assert not store.put("", "huge", Stored(b"x" * 11, b""))
    assert store.put("", "large", Stored(b"x" * 8, b""))
    assert store.get("", "c") == small
    with pytest.raises(YardError):
        store.get("", "a")


def test_settings_reach_the_worker(dialects):
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}", "detail": "auto"}
    job = asked(
        dialects,
        input=[{"role": "user", "content": [picture]}],
        text={"format": {"type": "json_schema", "name": "x", "schema": COLOUR}},
        reasoning={"effort": "none"},
        truncation="auto",
        temperature=0,
    )
    assert job["chat"] == {"messages": [{"role": "user", "parts": [{"image": PICTURE}]}], "think": False}
    assert json.loads(job["constraint"]["json_schema"]) == COLOUR
    assert (job["trim"], job["sampling"]) == (True, {"temperature": 0})


def test_hosted_tools_are_listed_as_ignored(dialects):
    reply = respond(dialects, "hello", tools=[{"type": "web_search"}], text={"verbosity": "low"}).json()
    assert set(reply["llamayard"]["ignored"]) == {"tools[type=web_search]", "text.verbosity"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [PAINT], "tool_choice": {"type": "function", "name": "wash"}}, "tool_choice"),
    ],
)
def test_bad_field_is_named(dialects, fields, param):
    assert refusal(respond(dialects, "hello", stream=True, **fields))["param"] == param


@pytest.mark.parametrize("limit", [{"max_responses": 4}, {"max_bytes": 8}])
def test_one_key_cannot_evict_the_responses_of_another(limit):
    store, small = ResponseStore(**limit), Stored(b"1", b"2")
    store.put("quiet", "only", small)
    for number in range(20):
        assert store.put("busy", str(number), small)
    assert store.get("quiet", "only") == small
