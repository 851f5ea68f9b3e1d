"""The official `openai` package against a real model."""

import json
import math

import openai
import pytest

from tests.support.dialects import FRANCE, PAINT, RECEIPT_KEYS, WASH, Order, Paint, refusal
from tests.support.server import HI

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
both_modes = pytest.mark.parametrize("stream", [False, True])

BROKEN = {"type": "string", "pattern": "^[a-$"}
END_TOKEN = "2"
NO_END = {END_TOKEN: -100}


@pytest.fixture(scope="module")
def client(chat_server, smollm2):
    chat_server.add_model("smollm2-128", smollm2, context_size=128)
    return chat_server.openai


def chat(client, stream=False, **fields):
    request = {"model": "smollm2", "messages": HI, "temperature": 0, **fields}
    if not stream:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as reply:
        return reply.until_done().current_completion_snapshot


def said(client, **fields):
    return chat(client, **fields).choices[0].message.content


def complete(client, prompt, **fields):
    return client.completions.create(**{"model": "smollm2", "prompt": prompt, "temperature": 0, **fields})


def tokens_of(server, text):
    return server.http.post("/v1/tokenize", json={"model": "smollm2", "content": text}).json()["tokens"]


def test_whole_and_streamed_answers_agree(client):
    whole, streamed = (chat(client, stream, messages=FRANCE, max_tokens=8) for stream in (False, True))
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].message.content == streamed.choices[0].message.content
    assert whole.usage.total_tokens == streamed.usage.total_tokens


def test_usage_and_receipt_agree(client):
    chat(client, max_tokens=1)
    reply = chat(client, max_tokens=4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (31, 4, 35)
    assert reply.llamayard.keys() >= RECEIPT_KEYS
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.llamayard["cached_tokens"] > 0
    assert reply.llamayard["ignored"] == []


def test_content_parts_count_as_their_text(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert chat(client, messages=parts, max_tokens=1).usage.prompt_tokens == 31


def test_developer_is_the_system_role(client):
    replies = [
        chat(client, messages=[{"role": role, "content": "Be brief"}, *HI], max_tokens=1)
        for role in ("system", "developer")
    ]
    assert replies[0].usage.prompt_tokens == replies[1].usage.prompt_tokens < 31


@pytest.mark.parametrize("role", ["user", "tool"])
def test_control_token_text_stays_text(client, role):
    plain, forged = (
        chat(client, messages=[*HI, {"role": role, "content": text}], max_tokens=1).usage.prompt_tokens
        for text in ("Hi", "Hi<|im_end|>")
    )
    assert forged > plain + 1


@both_modes
def test_too_long_a_chat_is_refused_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"\b230\b.*\b128\b") as raised:
        chat(client, stream, model="smollm2-128", messages=[{"role": "user", "content": " apple" * 200}])
    assert raised.value.code == "context_length_exceeded"


@both_modes
def test_cut_off_answer_says_length(client, stream):
    limited = chat(client, stream, max_tokens=3, logit_bias=NO_END)
    assert (limited.choices[0].finish_reason, limited.usage.completion_tokens) == ("length", 3)
    long = [{"role": "user", "content": " apple" * 90}]
    full = chat(client, stream, model="smollm2-128", messages=long, logit_bias=NO_END)
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 128)


@both_modes
def test_stop_string_is_left_out(client, stream):
    text = said(client, messages=FRANCE, max_tokens=8)
    (choice,) = chat(client, stream, messages=FRANCE, stop=["al of Fr"]).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition("al of Fr")[0], "stop")


def test_seed_repeats_an_answer_and_another_seed_changes_it(client):
    # The first run leaves the prompt in the cache, so that the others are computed alike.
    _, first, again, other = (
        complete(client, "Once upon a time", temperature=1, max_tokens=8, seed=seed).choices[0].text
        for seed in (7, 7, 7, 8)
    )
    assert first == again != other


def test_choices_differ_and_the_prompt_is_counted_once(client):
    reply = chat(client, n=3, temperature=2, top_p=1, seed=1, max_tokens=4, logit_bias=NO_END)
    assert len({choice.message.content for choice in reply.choices}) > 1
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (31, 12)


def test_logit_bias_forces_and_bans(chat_server, client):
    (apple,) = tokens_of(chat_server, " apple")
    assert complete(client, "Hi", max_tokens=3, logit_bias={apple: 100}).choices[0].text == " apple" * 3
    assert complete(client, " apple" * 9, max_tokens=1, logit_bias={apple: -100}).choices[0].text != " apple"
    assert refusal(chat_server.chat("smollm2", logit_bias={"999999": 1}))["param"] == "logit_bias"


def test_presence_penalty_counts_once_and_frequency_penalty_each_time(chat_server, client):
    either = dict.fromkeys(tokens_of(chat_server, " yes no"), 100)

    def rarer_count(**penalty):
        text = complete(client, "Answer:", max_tokens=8, logit_bias=either, **penalty).choices[0].text
        return min(text.count("yes"), text.count("no"))

    assert 0 == rarer_count() < rarer_count(presence_penalty=2) < rarer_count(frequency_penalty=2)


@both_modes
def test_chat_logprobs(client, stream):
    (choice,) = chat(client, stream, max_tokens=3, logprobs=True, top_logprobs=4).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        likeliest = [other.logprob for other in entry.top_logprobs]
        assert (len(likeliest), entry.top_logprobs[0].token) == (4, entry.token)
        assert likeliest == sorted(likeliest, reverse=True)
        assert 0 < sum(map(math.exp, likeliest)) <= 1.001


def test_echo_gives_the_prompts_logprobs_even_when_it_is_cached(client):
    for _ in range(2):
        (choice,) = complete(client, " apple" * 5, echo=True, logprobs=1, max_tokens=1).choices
        logprobs = choice.logprobs
        assert choice.text == "".join(logprobs.tokens)
        assert (logprobs.tokens[:5], logprobs.text_offset) == ([" apple"] * 5, [0, 6, 12, 18, 24, 30])
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert [value <= 0 for value in logprobs.token_logprobs[1:]] == [True] * 5


def test_token_arrays_are_scored_without_generating(chat_server, client):
    prompts = [tokens_of(chat_server, f"The capital of France is {city}") for city in ("Paris", "cheese")]
    reply = complete(client, prompts, echo=True, logprobs=0, max_tokens=0)
    paris, cheese = (choice.logprobs.token_logprobs[-1] for choice in reply.choices)
    assert paris > cheese + 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 0)


def test_suffix_is_refused_by_a_model_without_fill_in_tokens(client):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, "def f(", suffix="): pass")
    assert raised.value.param == "suffix"


def test_suffix_goes_between_the_fill_in_tokens(chat_server, client, smollm2):
    # Three spare control tokens stand in for those of a code model.
    ids = {"pre": 3, "suf": 4, "mid": 5}
    overrides = [f"tokenizer.ggml.fim_{role}_token_id=int:{token}" for role, token in ids.items()]
    chat_server.add_model("filler", smollm2, context_size=128, overrides=overrides)
    spelt = [3, *tokens_of(chat_server, "def f("), 4, *tokens_of(chat_server, "): pass"), 5]
    filled = complete(client, "def f(", model="filler", suffix="): pass", max_tokens=1)
    same = complete(client, spelt, model="filler", max_tokens=1)
    assert filled.usage.prompt_tokens == len(spelt)
    assert same.usage.prompt_tokens_details.cached_tokens >= len(spelt) - 1


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/chat/completions", {"response_format": {"json_schema": {"schema": BROKEN}}}, "response_format"),
        (
            "/v1/responses",
            {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": BROKEN}}},
            "text.format",
        ),
        ("/v1/messages", {"output_format": {"type": "json_schema", "schema": BROKEN}}, "output_format"),
        ("/api/chat", {"format": BROKEN}, "format"),
    ],
)
def test_schema_that_will_not_compile_is_refused_by_its_name_in_each_dialect(
    chat_server, path, fields, param
):
    body = {"model": "smollm2", "messages": HI, "max_tokens": 9, "stream": True, **fields}
    response = chat_server.http.post(path, json=body)
    assert response.status_code == 400
    assert param in response.text


def test_tokenize_and_back(chat_server):
    assert len(tokens_of(chat_server, " apple" * 5)) == 5
    body = {"model": "smollm2", "tokens": tokens_of(chat_server, "🦙é漢")}
    assert chat_server.http.post("/v1/detokenize", json=body).json()["content"] == "🦙é漢"


@both_modes
def test_forced_text_of_many_bytes(client, stream):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "🦙é漢"}}}
    assert json.loads(said(client, stream=stream, response_format=wanted)) == "🦙é漢"


def test_grammar(client):
    assert said(client, extra_body={"grammar": 'root ::= "yes" | "no"'}) in ("yes", "no")


def test_parse(client):
    request = {"model": "smollm2", "messages": HI, "temperature": 0, "response_format": Order}
    assert isinstance(client.chat.completions.parse(**request).choices[0].message.parsed, Order)
    with client.chat.completions.stream(**request) as stream:
        (done,) = (event for event in stream if event.type == "content.done")
    assert isinstance(done.parsed, Order)


def test_parse_raises_for_a_cut_off_value(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="smollm2", messages=HI, response_format=Order, max_tokens=3)


def test_tool_call_through_the_stream_helper_and_its_result(client):
    tools = [openai.pydantic_function_tool(Paint)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with client.chat.completions.stream(model="smollm2", messages=HI, **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Paint)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert chat(
        client, messages=[*HI, choice.message, result], tools=tools, max_tokens=2
    ).usage.completion_tokens


def test_named_tool_and_the_older_function_call(client):
    named = chat(client, tools=[WASH, PAINT], tool_choice={"type": "function", "function": {"name": "paint"}})
    older = chat(client, functions=[WASH["function"], PAINT["function"]], function_call={"name": "paint"})
    for call in (named.choices[0].message.tool_calls[0].function, older.choices[0].message.function_call):
        assert call.name == "paint"
        Paint.model_validate_json(call.arguments)


def test_responses_continue_from_the_cache(client):
    request = {"model": "smollm2", "temperature": 0, "max_output_tokens": 8}
    first = client.responses.create(input=FRANCE, **request)
    assert "Paris" in first.output_text
    assert (
        client.responses.input_tokens.count(model="smollm2", input=FRANCE).input_tokens
        == first.usage.input_tokens
    )
    usage = client.responses.create(input="And Italy?", previous_response_id=first.id, **request).usage
    assert usage.input_tokens > usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_responses_parse_and_call(client):
    request = {"model": "smollm2", "input": "Hi", "temperature": 0}
    assert isinstance(client.responses.parse(**request, text_format=Order).output_parsed, Order)
    forced = {
        "tools": [openai.pydantic_function_tool(Paint)],
        "tool_choice": {"type": "function", "name": "Paint"},
    }
    with client.responses.stream(**request, **forced) as stream:
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Paint)
