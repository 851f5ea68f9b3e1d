"""instructor and LangChain against a real model."""

import instructor
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.support.dialects import FRANCE, Order, Paint, anthropic_client
from tests.support.server import HI


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_over_openai(chat_server, mode):
    client = instructor.from_openai(chat_server.openai, mode=instructor.Mode[mode])
    order = client.create(model="smollm2", messages=HI, response_model=Order, temperature=0, max_retries=0)
    assert isinstance(order, Order)


def test_instructor_over_anthropic(chat_server):
    client = instructor.from_anthropic(anthropic_client(chat_server))
    order = client.create(model="smollm2", messages=HI, response_model=Order, max_tokens=80, max_retries=0)
    assert isinstance(order, Order)


def chat_model(server, dialect, max_tokens):
    shared = {"model": "smollm2", "temperature": 0}
    if dialect == "ollama":
        return ChatOllama(base_url=server.url, num_predict=max_tokens, **shared)
    shared |= {"api_key": "none", "max_tokens": max_tokens, "max_retries": 0}
    if dialect == "anthropic":
        return ChatAnthropic(base_url=server.url, **shared)
    responses = dialect == "responses"
    return ChatOpenAI(base_url=f"{server.url}/v1", use_responses_api=responses, stream_usage=True, **shared)


every_dialect = pytest.mark.parametrize("dialect", ["openai", "responses", "anthropic", "ollama"])


@every_dialect
def test_langchain_streams(chat_server, dialect):
    first, *rest = chat_model(chat_server, dialect, 7).stream(FRANCE)
    message = sum(rest, first)
    assert "Paris" in message.text
    assert (message.usage_metadata["input_tokens"], message.usage_metadata["output_tokens"]) == (37, 7)


@every_dialect
def test_langchain_structured_output(chat_server, dialect):
    assert isinstance(chat_model(chat_server, dialect, 80).with_structured_output(Order).invoke("Hi"), Order)


@pytest.mark.parametrize("dialect", ["openai", "responses", "anthropic"])
def test_langchain_tool_round(chat_server, dialect):
    asking = chat_model(chat_server, dialect, 80).bind_tools([Paint], tool_choice="Paint").invoke("Hi")
    (call,) = asking.tool_calls
    Paint.model_validate(call["args"])
    history = [HumanMessage("Hi"), asking, ToolMessage("done", tool_call_id=call["id"])]
    answer = chat_model(chat_server, dialect, 2).bind_tools([Paint]).invoke(history)
    assert answer.usage_metadata["input_tokens"] > asking.usage_metadata["input_tokens"]
