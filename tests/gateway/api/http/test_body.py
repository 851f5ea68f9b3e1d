import json

import pytest
from pydantic import ValidationError

from gateway.api.anthropic.request import MessagesRequest
from gateway.api.http.body import MAX_JSON_VALUES, parse_json, validate
from gateway.api.ollama.request import ChatRequest as OllamaRequest
from gateway.api.openai.chat_request import ChatRequest
from gateway.api.openai.responses.request import ResponseRequest
from gateway.errors import YardError
from tests.support.server import HI


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": ["Hi"]}, "Invalid messages[0]: input should be an object"),
        ({"max_tokens": True}, "Invalid max_tokens: input should be a valid number"),
        ({"temperature": False}, "Invalid temperature: input should be a valid number"),
        ({"stop": 5}, "Invalid stop: input should be a string or a list"),
        ({"stop": ["x"] * 65}, "Invalid stop: list should have at most 64 items, not 65"),
        ({"tool_choice": 5}, "Invalid tool_choice: input should be an object or a string"),
        (
            {"logit_bias": dict.fromkeys(map(str, range(5000)), "x")},
            "Invalid logit_bias: it should have at most 4096 entries, not 5000",
        ),
    ],
)
def test_a_wrong_value_is_described_in_the_words_of_json(fields, cause):
    with pytest.raises(YardError) as refused:
        validate(ChatRequest, {"messages": HI, **fields})
    assert refused.value.cause == cause


def test_a_boolean_is_no_number_at_any_depth():
    with pytest.raises(YardError) as refused:
        validate(OllamaRequest, {"messages": HI, "stream": False, "options": {"num_predict": True}})
    assert refused.value.param == "options.num_predict"


@pytest.mark.parametrize("model", [ChatRequest, MessagesRequest, OllamaRequest, ResponseRequest])
def test_many_wrong_parts_do_not_each_make_an_error(model):
    messages = [{"role": "user", "content": [0] * 50}] * 50
    with pytest.raises(ValidationError) as refused:
        model.model_validate({"messages": messages, "input": messages, "max_tokens": 1})
    assert refused.value.error_count() == 1


@pytest.mark.parametrize("value", [[], {}, "a"])
def test_values_are_limited_but_their_marks_in_text_are_not(value):
    many = [value] * MAX_JSON_VALUES
    text = 'a "quote" \\' + json.dumps(many) + "\\"
    assert parse_json(json.dumps({"text": text}).encode()) == {"text": text}
    with pytest.raises(YardError, match="300,000 strings, objects and lists"):
        parse_json(json.dumps({"text": text, "many": many}).encode())
