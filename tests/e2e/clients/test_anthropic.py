"""The official `anthropic` package against a real model."""

import anthropic
import pytest

from tests.support.dialects import COLOUR, FRANCE, Order, Paint, anthropic_client
from tests.support.server import HI

GREEDY = {"model": "smollm2", "extra_body": {"temperature": 0}}
TOOLS = [{"name": "paint", "input_schema": COLOUR}]


@pytest.fixture(scope="module")
def messages(chat_server):
    return anthropic_client(chat_server).messages


def test_whole_and_streamed_answers_agree(messages):
    whole = messages.create(**GREEDY, messages=FRANCE, max_tokens=7)
    with messages.stream(**GREEDY, messages=FRANCE, max_tokens=7) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        final = stream.get_final_message()
    assert "Paris" in whole.content[0].text
    assert (final.stop_reason, final.usage.output_tokens) == ("max_tokens", 7)
    assert final.usage.cache_read_input_tokens > 0


def test_count_tokens_is_what_a_message_uses(messages):
    assert messages.count_tokens(model="smollm2", messages=HI).input_tokens == 31
    request = {"messages": HI, "system": "Be brief", "tools": TOOLS}
    usage = messages.create(**GREEDY, **request, max_tokens=1).usage
    counted = messages.count_tokens(model="smollm2", **request).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens > 31


def test_last_assistant_message_is_continued(messages):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    assert messages.create(**GREEDY, messages=begun, max_tokens=1).content[0].text == " Paris"


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "paint"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_forced_tool_and_its_result(messages, choice):
    with messages.stream(**GREEDY, messages=HI, tools=TOOLS, tool_choice=choice, max_tokens=60) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "paint")
    Paint.model_validate(call.input)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "done"}]}
    history = [*HI, {"role": "assistant", "content": reply.content}, result]
    assert messages.create(**GREEDY, messages=history, tools=TOOLS, max_tokens=2).usage.output_tokens


def test_parse(messages):
    # The package moves an integer's bounds from the schema to its description, so `Order` could fail.
    assert isinstance(
        messages.parse(**GREEDY, messages=HI, max_tokens=60, output_format=Paint).parsed_output, Paint
    )


def test_output_format_holds_every_bound(messages):
    wanted = {"format": {"type": "json_schema", "schema": Order.model_json_schema()}}
    reply = messages.create(**GREEDY, messages=HI, max_tokens=60, output_config=wanted)
    assert reply.stop_reason == "end_turn"
    Order.model_validate_json(reply.content[0].text)


def test_too_long_a_prompt(messages):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*4096"):
        messages.create(**GREEDY, messages=[{"role": "user", "content": " apple" * 5000}], max_tokens=1)
