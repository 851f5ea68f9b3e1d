"""Schemas, grammars and tools through the official client, on the starter model."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from benchmarks.schemas.samples import Owner, validate, varied_schemas
from tests.support.server import HI

PAINT = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": PAINT}}]
CALL = '{"name": "paint", "arguments": {"colour": "red"}}'


class Move(BaseModel):
    """Move the robot."""

    direction: Literal["left", "right"]
    steps: int = Field(ge=1, le=5)


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
def ask(chat_server):
    def create(messages=HI, model="smollm2", **fields):
        fields = {"temperature": 0, "max_tokens": 200} | fields
        return chat_server.openai.chat.completions.create(model=model, messages=messages, **fields)

    return create


def test_one_streamed_call_has_one_index_one_id_and_one_name(ask):
    chunks = ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, stream=True)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
    assert {piece.index for piece in pieces} == {0}
    assert [(bool(p.id), p.function.name) for p in pieces if p.id or p.function.name] == [(True, "paint")]
    validate(json.loads("".join(piece.function.arguments or "" for piece in pieces)), PAINT)
    assert choices[-1].finish_reason == "tool_calls"


def test_a_named_tool_is_called_and_its_result_is_read(ask):
    tools = [*TOOLS, openai.pydantic_function_tool(Move)]
    reply = ask(tools=tools, tool_choice=named("Move")).choices[0].message
    [call] = reply.tool_calls
    assert call.function.name == "Move"
    Move.model_validate_json(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": " apple" * 50}
    answers = [ask(messages, tools=tools, max_tokens=1) for messages in (HI, [*HI, reply, result])]
    assert answers[1].usage.prompt_tokens > answers[0].usage.prompt_tokens + 50


def test_a_required_call_is_one_of_the_tools(ask):
    choice = ask(
        tools=[*TOOLS, openai.pydantic_function_tool(Move)], tool_choice="required", max_tokens=500
    ).choices[0]
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        schema = {"paint": PAINT, "Move": Move.model_json_schema()}[call.function.name]
        validate(json.loads(call.function.arguments), schema)


def test_tool_choice_none_forbids_a_call(chat_server, ask):
    chat_server.add_scripted("caller", {"tokens": [CALL]})
    assert ask(model="caller", tools=TOOLS).choices[0].finish_reason == "tool_calls"
    reply = ask(model="caller", tools=TOOLS, tool_choice="none").choices[0].message
    assert (reply.content, reply.tool_calls) == (CALL, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"response_format": fitting({"type": "string", "pattern": "^[a-$"})}, "response_format"),
        ({"extra_body": {"grammar": "root ::= missing"}}, "grammar"),
    ],
)
def test_what_cannot_be_honoured_gets_400_before_any_token(ask, fields, param, stream):
    with pytest.raises(openai.BadRequestError, match=param) as refusal:
        ask(stream=stream, **fields)
    assert refusal.value.param.startswith(param)


def test_a_model_that_craves_whitespace_still_closes_the_object(chat_server, ask):
    blanks = [
        chat_server.http.post("/v1/tokenize", json={"model": "smollm2", "content": text}).json()["tokens"][0]
        for text in (" ", "\n", "\t", "  ")
    ]
    bias = dict.fromkeys(map(str, blanks), 100)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    choice = ask(response_format=fitting(schema), logit_bias=bias).choices[0]
    assert (choice.finish_reason, choice.message.content) in [
        ("stop", '{"ok": true}'),
        ("stop", '{"ok": false}'),
    ]
    grammar = 'root ::= "[" ws "]"\nws ::= ([ \\t\\n] ws)?'
    choice = ask(extra_body={"grammar": grammar}, logit_bias=bias).choices[0]
    assert (choice.finish_reason, json.loads(choice.message.content)) == ("stop", [])


def test_a_value_cut_short_says_length(ask):
    reply = ask(response_format=fitting({"const": "one two three four five six"}), max_tokens=3)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


def test_characters_that_span_tokens_stream_whole(ask):
    chunks = ask(response_format=fitting({"const": "🦙é漢"}), stream=True)
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == '"🦙é漢"'


def test_json_object_gives_an_object(ask):
    question = [{"role": "user", "content": "Give the name and age of Ada, 36, as JSON."}]
    choice = ask(question, response_format={"type": "json_object"}).choices[0]
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


def test_the_clients_parse_gives_a_pydantic_model(chat_server):
    reply = chat_server.openai.chat.completions.parse(
        model="smollm2", messages=HI, response_format=Owner, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Owner)


def test_replies_that_stop_fit_their_schemas(ask):
    schemas = varied_schemas(200)[1::25]
    choices = [ask(response_format=fitting(schema), max_tokens=48).choices[0] for schema in schemas]
    stopped = [
        (c.message.content, s) for c, s in zip(choices, schemas, strict=True) if c.finish_reason == "stop"
    ]
    assert stopped
    for text, schema in stopped:
        validate(json.loads(text), schema)


def test_an_echoed_prompt_has_its_log_probabilities(chat_server):
    choice = chat_server.openai.completions.create(
        model="smollm2", prompt=" apple" * 5, echo=True, logprobs=1, max_tokens=1, temperature=0
    ).choices[0]
    scores = choice.logprobs
    assert choice.text.startswith(" apple" * 5)
    assert len(scores.tokens) == len(scores.token_logprobs) == len(scores.text_offset) == 6
    assert scores.token_logprobs[0] is None and max(scores.token_logprobs[1:]) <= 0
