"""The prefix cache as a client sees it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import wait_for
from tests.support.tiny_models import write_tiny_model

APPLES = " apple" * 300
# Batches of different sizes round differently, and 8-bit activations magnify that.
TOLERANCE = 0.35


def complete(client, prompt, model="chat", **fields):
    fields = {"max_tokens": 1, "temperature": 0, "logprobs": 5} | fields
    return client.completions.create(model=model, prompt=prompt, **fields)


def cached(reply):
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.llamayard["cached_tokens"]
    return reply.llamayard["cached_tokens"]


def assert_same_choices(reply, reference):
    """Token by token, until a near-tie sends the two different ways."""
    ours, theirs = reply.choices[0].logprobs, reference.choices[0].logprobs
    for index, (token, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=True)):
        options = theirs.top_logprobs[index]
        assert ours.token_logprobs[index] == pytest.approx(options[token], abs=TOLERANCE)
        if token != other:
            assert options[token] == pytest.approx(options[other], abs=TOLERANCE)
            return


def test_an_unrelated_request_leaves_a_long_prefix_cached(server):
    complete(server.openai, APPLES + " red")
    complete(server.openai, "Hi")
    third = complete(server.openai, APPLES + " blue")
    assert cached(third) == 300
    assert (third.llamayard["cache"]["source"], third.llamayard["cache"]["diverged_at"]) == ("pool", 300)
    assert_same_choices(third, complete(server.openai, APPLES + " blue", "cold"))


def test_a_busy_sequence_lends_its_prefix(server):
    prefix = " river" * 100
    first = complete(
        server.openai, prefix + " red", max_tokens=900, stream=True, logit_bias={0: -100, 2: -100}
    )
    with first:
        next(first)
        second = complete(server.openai, prefix + " blue", max_tokens=4)
        assert len(server.get("/admin/requests")) == 1
    assert cached(second) == 100
    assert_same_choices(second, complete(server.openai, prefix + " blue", "cold", max_tokens=4))


def test_parallel_chats_never_see_each_others_state(server):
    words = ["zebra", "violin", "copper", "tulip", "glacier", "pepper", "falcon", "marble"]
    chats = {word: f"Remember the word {word}." for word in words}

    def turn(word):
        return complete(server.openai, chats[word] + " The word is", max_tokens=2)

    for number in range(5):
        with ThreadPoolExecutor(4) as pool:
            replies = dict(zip(words, pool.map(turn, words), strict=True))
        for word, reply in replies.items():
            assert not any(other in reply.choices[0].text for other in words if other != word)
            # "Remember the word" is all that two chats share.
            assert cached(reply) <= (reply.usage.prompt_tokens - 3 if number else 3)
            if number == 4:
                assert_same_choices(
                    reply, complete(server.openai, chats[word] + " The word is", "cold", max_tokens=2)
                )
            chats[word] += " The word is" + reply.choices[0].text


def test_every_shortcut_on_gives_the_text_of_every_shortcut_off(server):
    lines = "".join(
        f"self.{name} = {name}\n" for name in ("width", "height", "colour", "owner", "label", "price")
    )
    prompt = f"# Box\n{lines}\n# Box\n{lines}\n# Box\n"
    complete(server.openai, prompt[:100])
    quick, plain = (complete(server.openai, prompt, model, max_tokens=36) for model in ("chat", "cold"))
    assert cached(quick) > 0 == cached(plain) == plain.llamayard["drafted_tokens"]
    assert_same_choices(quick, plain)


def test_the_way_into_the_next_turn_is_computed_ahead(server):
    def counter(name):
        return server.workers("chat")[0]["counters"].get(name, 0)

    def ask(model):
        fields = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        return server.openai.chat.completions.create(model=model, messages=messages, **fields)

    messages = [{"role": "user", "content": "Name a river."}]
    complete(server.openai, "Hi")
    earlier, first = counter("ahead_tokens"), ask("chat")
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *messages]
    wait_for(lambda: counter("ahead_tokens") > earlier)
    before, second = counter("computed_tokens"), ask("chat")
    assert cached(second) == first.usage.prompt_tokens
    # The reply's one token, and the five that end its turn and open the user's.
    assert counter("computed_tokens") - before == second.usage.prompt_tokens - cached(second) - 6
    ours, theirs = (reply.choices[0].logprobs.content[0].logprob for reply in (second, ask("cold")))
    assert ours == pytest.approx(theirs, abs=TOLERANCE)


def test_a_prefix_survives_a_swap_a_crash_and_a_restart(serve, smollm2, tmp_path):
    server = serve(MAX_LOADED_MODELS=1)
    server.add_model("chat", smollm2, context_size=512, kv_pool=512)
    server.add_model("other", write_tiny_model(tmp_path / "other.gguf"), context_size=256, kv_pool=256)
    cold = complete(server.openai, APPLES + " red")
    complete(server.openai, "Hi", "other")
    swapped = complete(server.openai, APPLES + " red")
    assert (cached(swapped), swapped.llamayard["cache"]["source"]) == (300, "disk")
    assert_same_choices(swapped, cold)

    complete(server.openai, " river" * 60)
    wait_for(lambda: len(list((server.state / "prompt-cache").glob("*.kv"))) == 2)
    os.kill(server.workers("chat")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: server.get("/admin/crashes"))
    assert cached(complete(server.openai, " river" * 60 + " red")) == 60

    assert cached(complete(server.restart().openai, APPLES + " blue")) == 300


def test_api_keys_share_no_prefix(serve, tmp_path):
    server = serve(API_KEY="first-key,second-key")
    server.add_model("chat", write_tiny_model(tmp_path / "chat.gguf"))
    first, second = (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=key) for key in ("first-key", "second-key")
    )
    assert [cached(complete(client, APPLES)) > 0 for client in (first, second, first)] == [False, False, True]
