"""What must hold wherever a model is placed."""

import pytest

from tests.support.gpus import MIB

PROMPT = "the red apple " * 30
# llama.cpp logs each buffer's size to a hundredth of a MiB.
ROUNDING_BYTES = MIB // 32


def reply(server, model, prompt=PROMPT):
    """The tokens of a greedy reply, and their log probabilities."""
    body = {"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 1}
    response = server.http.post("/v1/completions", json=body)
    assert response.is_success, response.text
    logprobs = response.json()["choices"][0]["logprobs"]
    return logprobs["tokens"], logprobs["token_logprobs"]


def assert_replies_as_the_cpu(server, model, weights):
    tokens, logprobs = reply(server, model)
    server.add_model(f"{model}-cpu", weights, gpu_layers=0, context_size=512)
    cpu_tokens, cpu_logprobs = reply(server, f"{model}-cpu")
    assert placement(server, f"{model}-cpu")["gpu_layers"] == 0
    assert len(tokens) == 12
    assert tokens == cpu_tokens
    assert logprobs == pytest.approx(cpu_logprobs, abs=0.02)


def placement(server, model):
    (worker,) = server.workers(model)
    return worker["placement"]


def devices(server, model):
    return {device["name"]: device for device in placement(server, model)["devices"]}


def assert_bytes_are_the_cards_own(server, cards):
    for number, card in enumerate(cards):
        reported = sum(
            device["weights_bytes"] + device["kv_bytes"] + device["compute_bytes"]
            for worker in server.workers()
            for device in worker["placement"]["devices"]
            if device["name"] == f"RPC{number}"
        )
        assert reported == pytest.approx(card.allocated, abs=ROUNDING_BYTES)
