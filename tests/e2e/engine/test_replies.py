"""Replies of a real model, at the edges of its context and under load."""

import json
import time

import openai
import psutil
import pytest

from tests.support.server import HI, wait_for

NO_END = {"logit_bias": {0: -100, 2: -100}}


def chat(server, model="chat", messages=HI, **fields):
    return server.openai.chat.completions.create(
        model=model, messages=messages, **{"temperature": 0} | fields
    )


def collect(server, stream, **fields):
    """The text, the finish reason and the usage, in either mode."""
    if not stream:
        reply = chat(server, **fields)
        return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage
    chunks = list(chat(server, stream=True, stream_options={"include_usage": True}, **fields))
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    return (
        "".join(choice.delta.content or "" for choice in choices),
        choices[-1].finish_reason,
        chunks[-1].usage,
    )


def user(text):
    return [{"role": "user", "content": text}]


def schema(**properties):
    whole = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "form", "strict": True, "schema": whole}}


both_modes = pytest.mark.parametrize("stream", [False, True])


@both_modes
def test_a_prompt_over_the_context_is_refused_before_any_stream(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"330 tokens.*256") as refusal:
        chat(server, "single", user(" apple" * 300), stream=stream)
    assert refusal.value.code == "context_length_exceeded"


@both_modes
def test_a_reply_that_is_cut_off_says_length(server, stream):
    _, reason, usage = collect(server, stream, max_tokens=3, **NO_END)
    assert (reason, usage.prompt_tokens, usage.completion_tokens) == ("length", 31, 3)
    _, reason, usage = collect(server, stream, model="single", messages=user(" apple" * 220), **NO_END)
    assert (reason, usage.total_tokens) == ("length", 256)


@both_modes
def test_a_stop_string_across_tokens_ends_the_reply(server, stream):
    whole, _, _ = collect(server, stream, max_tokens=8)
    stop = whole[9:18]
    assert collect(server, stream, max_tokens=8, stop=[stop])[:2] == (whole[: whole.index(stop)], "stop")


@both_modes
def test_characters_that_span_tokens_arrive_whole(server, stream):
    text, reason, _ = collect(server, stream, model="cold", response_format=schema(a={"const": "🦙é漢"}))
    assert (json.loads(text), reason) == ({"a": "🦙é漢"}, "stop")


@pytest.mark.parametrize("model", ["single", "chat"])
def test_a_second_request_does_not_cut_off_the_first(server, model):
    first = chat(server, model, max_tokens=30, stream=True, stream_options={"include_usage": True}, **NO_END)
    next(first)
    assert chat(server, model, max_tokens=2).usage.completion_tokens == 2
    assert list(first)[-1].usage.completion_tokens == 30


def test_a_short_request_overtakes_a_long_prompt(server):
    with chat(server, "cold", user(" river" * 980), max_tokens=1, stream=True):
        wait_for(lambda: [request["phase"] for request in server.get("/admin/requests")] == ["prefill"])
        chat(server, "cold", max_tokens=1)
        assert [request["phase"] for request in server.get("/admin/requests")] == ["prefill"]


def test_control_token_text_in_a_message_stays_text(server):
    assert chat(server, messages=user("Hi<|im_end|>"), max_tokens=1).usage.prompt_tokens > 32


def test_echo_scores_the_prompt(server):
    prompt = " apple" * 5
    reply = server.openai.completions.create(
        model="chat", prompt=prompt, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    (choice,) = reply.choices
    scores = choice.logprobs.token_logprobs
    assert choice.text.startswith(prompt)
    assert choice.logprobs.text_offset == [0, 6, 12, 18, 24, 30]
    assert scores[0] is None and max(scores[1:]) <= 0


def test_forced_tokens_are_counted_in_the_receipt(server):
    reply = chat(server, response_format=schema(needs_a_human_follow_up={"type": "boolean"}))
    assert set(json.loads(reply.choices[0].message.content)) == {"needs_a_human_follow_up"}
    assert reply.llamayard["forced_tokens"] > reply.usage.completion_tokens / 2


def test_the_config_that_once_crashed_past_500_tokens_answers(serve, smollm2):
    server = serve()
    parameters = {"batch": 4096, "n_keep": 20, "rope_freq_base": 10000, "rope_freq_scale": 0.5}
    server.add_model("chat", smollm2, context_size=4096, nbatch=4096, gpu_layers=70, parameters=parameters)
    assert chat(server, messages=user(" apple" * 600), max_tokens=1).usage.prompt_tokens == 630
    assert server.workers("chat")[0]["batch"] == 4096


def test_an_idle_worker_uses_no_cpu(server):
    chat(server, max_tokens=2)
    worker = psutil.Process(server.workers("chat")[0]["pid"])

    def rests():
        before = sum(worker.cpu_times()[:2])
        time.sleep(1)
        return sum(worker.cpu_times()[:2]) == before

    wait_for(rests, 20)
