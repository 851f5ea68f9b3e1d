"""Templates and the context's limit, on the starter model."""

import pytest

from tests.support.dialects import PAINT, Paint, anthropic_client, ollama_client
from tests.support.server import HI
from tests.support.tiny_models import write_tiny_model

CHATML = {
    "chat_message": "<|im_start|>{{.RoleName}}\n{{.Content}}<|im_end|>",
    "chat": "{{.Input}}\n<|im_start|>assistant\n",
}
RULE = {"role": "system", "content": "Be brief."}


def say(role, apples):
    return {"role": role, "content": " apple" * apples}


@pytest.fixture(scope="module")
def server(chat_server, smollm2):
    chat_server.add_model("go-trimmed", smollm2, template=CHATML, context_size=128, overflow="trim")
    return chat_server


def test_go_templates_that_spell_the_models_own_give_its_reply(server):
    messages = [RULE, {"role": "user", "content": "Hi<|im_end|>"}]
    own, go = (
        server.chat(model, messages, max_tokens=1, temperature=0).json()
        for model in ("smollm2", "go-trimmed")
    )
    assert go["usage"]["prompt_tokens"] == own["usage"]["prompt_tokens"]
    assert go["choices"] == own["choices"]


def test_the_receipt_counts_what_was_trimmed(server):
    old = [say("user", 80), say("assistant", 80)]
    trimmed, short = (
        server.chat("go-trimmed", [RULE, *turns, *HI], max_tokens=1).json() for turns in (old, [])
    )
    assert trimmed["usage"]["prompt_tokens"] == short["usage"]["prompt_tokens"]
    assert short["llamayard"]["trimmed_tokens"] == 0
    assert 160 < trimmed["llamayard"]["trimmed_tokens"] < 180


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_a_hundred_times_too_long_is_refused(server, stream):
    response = server.chat("smollm2", [say("user", 409_600)], stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "about 409" in error["message"] and "4096" in error["message"]


def test_a_template_and_a_vocabulary_that_both_add_bos_give_one(server, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}"
    server.add_model("one-bos", write_tiny_model(tmp_path / "one-bos.gguf", chat_template=template))
    text = {"model": "one-bos", "content": " apple" * 20, "add_special": True}
    tokens = server.http.post("/v1/tokenize", json=text).json()["tokens"]
    assert tokens[0] == 1 and tokens.count(1) == 1
    assert server.chat("one-bos", [say("user", 20)], max_tokens=1).json()["usage"]["prompt_tokens"] == len(
        tokens
    )
    # The cache compares tokens, so a hit shows that the chat had these.
    same = server.http.post("/v1/completions", json={"model": "one-bos", "prompt": tokens, "max_tokens": 1})
    assert same.json()["llamayard"]["cached_tokens"] >= len(tokens) - 1


@pytest.fixture(scope="module")
def thinker(server, smollm2):
    """The starter model was never taught to think, but it copies the thoughts that it is shown."""
    thought = "<think>\nA greeting.\n</think>\n\n"
    shown = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{thought}Hello<|im_end|>\n"
    asked = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n<think>{{ '\\n' }}"
    settings = {"temperature": 0, "max_tokens": 40}
    server.add_model(
        "thinker", smollm2, context_size=256, template={"jinja": shown * 3 + asked}, parameters=settings
    )
    return "thinker"


def test_the_thought_comes_apart_and_before_the_schema(server, thinker):
    reply = server.openai.chat.completions.parse(model=thinker, messages=HI, response_format=Paint)
    assert reply.choices[0].message.reasoning_content == "A greeting."
    assert reply.choices[0].message.parsed
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens


@pytest.mark.parametrize("think", [True, False])
def test_ollama_and_anthropic_switch_thinking(server, thinker, think):
    said = ollama_client(server).chat(thinker, HI, think=think).message
    assert (said.thinking, said.content.strip()) == ("A greeting." if think else None, "Hello")
    thinking = {"type": "adaptive" if think else "disabled"}
    reply = anthropic_client(server).messages.create(
        model=thinker, messages=HI, max_tokens=40, thinking=thinking
    )
    assert [block.type for block in reply.content] == (["thinking", "text"] if think else ["text"])


def test_ollama_gets_a_real_call_in_one_piece(server, smollm2):
    # With Go templates and no way to answer in words, the model is held to a call.
    server.add_model("held", smollm2, template=CHATML, context_size=256, function={"disable_no_action": True})
    chunks = list(
        ollama_client(server).chat("held", HI, tools=[PAINT], stream=True, options={"temperature": 0})
    )
    (call,) = (call for chunk in chunks for call in chunk.message.tool_calls or ())
    assert call.function.name == "paint" and Paint(**call.function.arguments)
    assert chunks[-1].done_reason == "stop"


def test_the_receipt_says_whose_call_format_is_used(server, smollm2):
    jinja = (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<|im_start|>"
        "{{ m.role + '\\n' + m.content }}{% for c in m.tool_calls %}<use {{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<set {{ k }}>{{ v }}</set>{% endfor %}</use>"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant{{ '\\n' }}"
    )
    server.add_model("own-tags", smollm2, context_size=512, template={"jinja": jinja})
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    reply = server.chat("own-tags", HI, tools=[PAINT], max_tokens=60, **forced).json()
    assert Paint.model_validate_json(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    assert reply["llamayard"]["tool_format"] == "native"
    assert "tool_format" not in server.chat("smollm2", HI, max_tokens=1).json()["llamayard"]
    tools = [{"name": "paint", "input_schema": PAINT["function"]["parameters"]}]
    requests = {
        "/v1/messages": {"messages": HI, "tools": tools, "max_tokens": 1},
        "/v1/responses": {
            "input": "Hi",
            "tools": [{"type": "function", **PAINT["function"]}],
            "max_output_tokens": 16,
        },
        "/api/chat": {"messages": HI, "tools": [PAINT], "stream": False, "options": {"num_predict": 1}},
    }
    for route, body in requests.items():
        receipt = server.http.post(route, json={"model": "smollm2", **body}).json()["llamayard"]
        assert receipt["tool_format"] == "generic"
