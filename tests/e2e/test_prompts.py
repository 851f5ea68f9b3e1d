"""Templates and the context's limit, on the starter model."""

import pytest

from tests.support.server import HI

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
