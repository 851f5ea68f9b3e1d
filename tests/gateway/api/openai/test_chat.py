"""Chat completions on scripted workers: the wire format, and what each field becomes."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gateway.api.common.fields import MAX_CHOICES, MAX_STOP_CHARS, MAX_STOPS
from tests.support.dialects import COLOUR, PAINT, PICTURE, RECEIPT_KEYS, WASH, events, job_in, refusal
from tests.support.server import HI

both_modes = pytest.mark.parametrize("stream", [False, True])


def answer(server, model, stream, **fields):
    """The completion, as the official client puts it together."""
    request = {"model": model, "messages": HI}
    if not stream:
        return server.openai.chat.completions.create(**request, **fields)
    with server.openai.chat.completions.stream(**request, **fields) as reply:
        return reply.until_done().current_completion_snapshot


def asked(server, **fields):
    return job_in(server.chat("echo", **fields).raise_for_status().json()["choices"][0]["message"]["content"])


def test_whole_reply(dialects):
    response = dialects.chat("hello")
    reply = response.json()
    openai.types.chat.ChatCompletion.model_validate(reply)
    assert reply["id"].startswith("chatcmpl-")
    assert reply["model"] == "hello"
    message = {"role": "assistant", "content": "Hello there", "refusal": None}
    assert reply["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [5, 2, 7]
    assert reply["llamayard"].keys() >= RECEIPT_KEYS
    assert reply["llamayard"]["request_id"] == response.headers["x-request-id"]
    assert reply["llamayard"]["ignored"] == []


def test_stream_opens_with_the_role_and_ends_with_the_receipt(dialects):
    response = dialects.chat("hello", stream=True)
    first, *middle, last = chunks = events(response)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
        assert chunk["id"] == first["id"]
        assert "usage" not in chunk
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in middle) == "Hello there"
    assert last["choices"][0]["finish_reason"] == "stop"
    assert last["llamayard"].keys() >= RECEIPT_KEYS
    assert response.text.endswith("data: [DONE]\n\n")


def test_usage_comes_in_a_last_chunk_of_its_own(dialects):
    *rest, last = events(dialects.chat("hello", stream=True, stream_options={"include_usage": True}))
    assert all(chunk["usage"] is None for chunk in rest)
    assert rest[-1]["choices"][0]["finish_reason"] == "stop"
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 7)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == last["llamayard"]["cached_tokens"]


@both_modes
def test_characters_that_span_tokens_arrive_whole(dialects, stream):
    assert answer(dialects, "bytes", stream).choices[0].message.content == "🦙é\u2028漢\x85"


@both_modes
@pytest.mark.parametrize("stop", ["wo three", ["never", "wo three", ""]])
def test_stop_string_that_spans_tokens(dialects, stream, stop):
    (choice,) = answer(dialects, "counting", stream, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("one t", "stop")


@both_modes
@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_cut_off_answer_says_length(dialects, stream, field):
    (choice,) = answer(dialects, "counting", stream, **{field: 3}).choices
    assert (choice.message.content, choice.finish_reason) == ("one two thr", "length")


@both_modes
def test_each_of_n_choices_has_its_text_and_finish_reason(dialects, stream):
    choices = answer(dialects, "hello", stream, n=3).choices
    assert [(c.index, c.message.content, c.finish_reason) for c in choices] == [
        (index, "Hello there", "stop") for index in range(3)
    ]


@both_modes
def test_empty_answer(dialects, stream):
    (choice,) = answer(dialects, "silent", stream).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


@both_modes
def test_thinking_goes_to_reasoning_content(dialects, stream):
    message = answer(dialects, "thinker", stream).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see", "Four")


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.slow
def test_second_request_does_not_cut_off_the_first(dialects, slots):
    dialects.add_scripted(model := f"slots{slots}", {"repeat": 200, "delay_s": 0.001}, parallel=slots)
    request = {"model": model, "messages": HI, "stream": True, "stream_options": {"include_usage": True}}
    first = dialects.openai.chat.completions.create(**request)
    next(first)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(dialects.chat, model, max_tokens=2)
        *_, ending, usage = first
    assert (ending.choices[0].finish_reason, usage.usage.completion_tokens) == ("stop", 400)
    assert second.result().json()["choices"][0]["message"]["content"] == "Hello there"


def test_crash_in_a_stream_raises_in_the_client(dialects, dying):
    reasons = []
    with pytest.raises(openai.APIError) as raised:
        for chunk in dialects.openai.chat.completions.create(model=dying, messages=HI, stream=True):
            reasons.append(chunk.choices[0].finish_reason)
    assert raised.value.code == "worker_crashed"
    assert set(reasons) == {None}
    assert dialects.chat(dying, max_tokens=1).status_code == 200


def test_crash_in_a_whole_reply_is_502(dialects, dying):
    assert refusal(dialects.chat(dying), 502)["code"] == "worker_crashed"


@both_modes
def test_unknown_model_is_404(dialects, stream):
    assert refusal(dialects.chat("absent", stream=stream), 404)["code"] == "model_not_found"


def test_parallel_calls(dialects):
    (choice,) = answer(dialects, "caller", False, tools=[PAINT]).choices
    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"colour": "red"}, {"colour": "blue"}]
    assert len({call.id for call in calls}) == 2


def test_streamed_call_names_itself_once(dialects):
    chunks = events(dialects.chat("caller", tools=[PAINT], stream=True))
    pieces = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    for index, colour in enumerate(("red", "blue")):
        first, *rest = own = [piece for piece in pieces if piece["index"] == index]
        assert (first["type"], first["function"]["name"]) == ("function", "paint")
        assert rest
        assert not any("id" in piece or "name" in piece["function"] for piece in rest)
        assert json.loads("".join(piece["function"]["arguments"] for piece in own)) == {"colour": colour}
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


@both_modes
def test_tool_choice_none_gives_no_call(dialects, stream):
    request = {"tools": [PAINT], "tool_choice": "none", "stream": stream}
    assert '"tool_calls"' not in dialects.chat("caller", **request).text


@both_modes
def test_older_functions(dialects, stream):
    (choice,) = answer(dialects, "caller", stream, functions=[PAINT["function"]]).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("paint", {"colour": "red"})
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)


def test_sampling_fields_reach_the_worker(dialects):
    fields = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.25, "repeat_penalty": 1.5}
    fields |= {"frequency_penalty": -2, "presence_penalty": 2, "logit_bias": {"5": -100}}
    sampling = asked(dialects, seed=2**40, max_completion_tokens=9, **fields)["sampling"]
    assert sampling == fields | {"seed": str(2**40), "max_tokens": 9}


def test_null_means_unset(dialects):
    names = "temperature top_p n stop seed max_tokens logit_bias logprobs top_logprobs tools tool_choice"
    nulls = dict.fromkeys([*names.split(), "stream", "stream_options", "response_format", "user"])
    assert asked(dialects, **nulls) == asked(dialects)
    assert dialects.chat("hello", **nulls).json()["llamayard"]["ignored"] == []


def test_messages_reach_the_worker(dialects):
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": '{"colour":"red"}'}}
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Look"}, picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
    ]
    past = {"id": "c1", "name": "paint", "arguments_json": '{"colour":"red"}'}
    assert asked(dialects, messages=messages)["chat"]["messages"] == [
        {"role": "developer", "parts": [{"text": "Be brief"}]},
        {"role": "user", "name": "ann", "parts": [{"text": "Look"}, {"image": PICTURE}]},
        {"role": "assistant", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "c1", "parts": [{"text": "done"}]},
    ]


def test_schema_keeps_its_key_order_and_integers(dialects):
    schema = {"type": "object", "properties": {"z": {"const": 2**53 + 1}, "a": {"type": "string"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert asked(dialects, response_format=wanted)["constraint"]["json_schema"] == json.dumps(schema)


def test_allowed_tools_narrow_the_offer(dialects):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "wash"}}]}
    chat = asked(
        dialects, tools=[PAINT, WASH], tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    assert [tool["name"] for tool in chat["chat"]["tools"]] == ["wash"]


@both_modes
def test_fields_without_effect_are_listed(dialects, stream):
    messages = [{"role": "user", "content": "Hi", "mood": "glad"}]
    fields = {
        "user": "u1",
        "service_tier": "flex",
        "store": True,
        "max_tokens": 9,
        "max_completion_tokens": 8,
    }
    response = dialects.chat("hello", messages, stream=stream, **fields)
    receipt = (events(response)[-1] if stream else response.json())["llamayard"]
    assert set(receipt["ignored"]) == {"user", "service_tier", "store", "max_tokens", "messages[].mood"}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        (user(None), "messages[0].content"),
        (user(7), "messages[0].content"),
        (user([{"type": "input_audio"}]), "messages[0].content[0].type"),
        (user([{"type": "text"}]), "messages[0].content[0].text"),
        (user([{"type": "image_url", "image_url": "cat.png"}]), "messages[0].content[0].image_url"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"n": 0}, "n"),
        ({"n": MAX_CHOICES + 1}, "n"),
        ({"stop": ["x"] * (MAX_STOPS + 1)}, "stop"),
        ({"stop": ["x" * (MAX_STOP_CHARS + 1)]}, "stop[0]"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": {"-1": 1}}, "logit_bias.-1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "grammar"),
        ({"response_format": {"schema": COLOUR | {"title": "x" * 300_000}}}, "response_format"),
        ({"tools": [PAINT, PAINT]}, "tools"),
        ({"tools": [PAINT], "tool_choice": WASH}, "tool_choice"),
        ({"tools": [PAINT], "tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_field_is_named_before_any_stream(dialects, fields, param):
    error = refusal(dialects.chat("hello", stream=True, **fields))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("field", "value", "limit"), [("n", 10**6, MAX_CHOICES), ("stop", ["x"] * 9999, MAX_STOPS)]
)
def test_refusal_states_the_limit(dialects, field, value, limit):
    assert str(limit) in refusal(dialects.chat("hello", **{field: value}))["message"]


def test_web_pictures_are_not_fetched_by_default(dialects):
    part = {"type": "image_url", "image_url": {"url": f"{dialects.url}/static/icon.svg"}}
    assert "ALLOW_IMAGE_URLS" in refusal(dialects.chat("hello", **user([part])))["message"]
