"""The cache on real llama.cpp memory of each kind, against runs that have no cache."""

import random

import pytest

from tests.support.direct import NO_SHORTCUTS
from tests.support.server import wait_for
from tests.support.tiny_models import RECURRENT, WINDOWED

KINDS = ["llama", RECURRENT, WINDOWED, "rwkv6", "bloom"]


def text(length, seed=0):
    return random.Random(seed).choices(range(260, 350), k=length)


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize("ram_bytes", [0, 1 << 24])
@pytest.mark.slow
def test_crowded_traffic_gets_the_answers_of_a_cold_run(load, tiny, architecture, ram_bytes):
    """The pool is too small, so sequences are shared, evicted, preempted and restored."""
    warm = load(
        tiny(architecture), context_size=256, kv_pool=512, batch=48, saved_cache={"ram_bytes": ram_bytes}
    )
    cold = load(tiny(architecture), **NO_SHORTCUTS)
    chance, history, cached = random.Random(1), [text(100, seed) for seed in range(3)], 0
    for turn in range(8):
        earlier = chance.choices(history, k=4)
        prompts = [
            [
                *old[: chance.choice([150, chance.randrange(150)])],
                *text(chance.randrange(1, 40), 4 * turn + index),
            ]
            for index, old in enumerate(earlier)
        ]
        for prompt, result in zip(prompts, warm.together(prompts, max_tokens=20, logprobs=0), strict=True):
            expected = cold.ask(list(result.finished.tokens), max_tokens=0, echo=True, logprobs=1)
            for ours, theirs in zip(result.logprobs, expected.logprobs[len(prompt) :], strict=False):
                assert ours.logprob == pytest.approx(theirs.logprob, abs=0.05)
                assert ours.logprob == pytest.approx(theirs.alternatives[0].logprob, abs=0.1)
            history.append(list(result.finished.tokens))
            cached += result.cached
    assert cached > 200


@pytest.mark.parametrize("architecture", KINDS)
def test_a_next_turn_and_a_repeat_are_cached(load, tiny, architecture):
    model = load(tiny(architecture))
    first = model.ask(text(100))
    assert model.ask([*first.finished.tokens, *text(5, 1)]).cached == 107
    again = model.ask(text(100))
    assert (again.cached, again.text) == (99, first.text)


def test_a_recurrent_model_recomputes_an_edited_history(load, tiny):
    model, cold = load(tiny(RECURRENT)), load(tiny(RECURRENT), **NO_SHORTCUTS)
    model.ask(" apple" * 40 + " red")
    edited = model.ask(" apple" * 20 + " blue", logprobs=0)
    edited.assert_same_as(cold.ask(" apple" * 20 + " blue", logprobs=0))
    assert edited.cached == 0
    assert "cannot go back" in edited.finished.cache.reason
    # The point where prompts part has been noticed, and kept for the next one.
    assert model.ask(" apple" * 20 + " red").cached == edited.finished.cache.diverged_at


@pytest.mark.parametrize("architecture", KINDS)
def test_prompts_that_arrive_together_compute_their_prefix_once(load, tiny, architecture):
    model = load(tiny(architecture), batch=32, speculation=False)
    results = model.together([[*text(400), 260 + index, 300] for index in range(4)], max_tokens=1)
    assert model.counter("computed_tokens") <= 400 + 4 * 8
    assert sorted(result.cached for result in results)[1] >= 394


@pytest.mark.parametrize("architecture", KINDS)
def test_choices_compute_their_prompt_once(load, tiny, architecture):
    model = load(tiny(architecture), parallel=1)
    result = model.ask(text(200), n=70, max_tokens=1)
    assert {delta.choice for delta in result.deltas} == set(range(70))
    assert len({result.text_of(choice) for choice in range(70)}) == 1
    assert model.counter("computed_tokens") == 199 + 70


def test_scopes_share_nothing(load):
    model = load(saved_cache={"ram_bytes": 1 << 24})
    pending = [model.start(text(300), scope=scope) for scope in ("a", "b")]
    assert [each.result().cached for each in pending] == [0, 0]
    stranger = model.ask(text(300), scope="c").finished
    assert (stranger.cached_tokens, stranger.cache.HasField("diverged_at")) == (0, False)
    assert model.ask(text(300), scope="a").cached == 299


def test_a_miss_names_the_token_where_the_prompt_left(load):
    model = load()
    assert model.ask(text(100)).finished.cache.source == "none"
    report = model.ask([*text(37), 3, *text(60)]).finished.cache
    assert (report.source, report.diverged_at) == ("pool", 37)
    assert "37" in report.reason


def test_the_cache_can_be_switched_off(load):
    model = load(prefix_cache=False)
    model.ask(text(100))
    assert model.ask(text(100)).finished.cache.reason == "the prefix cache is switched off"
    wait_for(lambda: model.backend.status().kv_used == 0)


def test_without_flash_attention_idle_prefixes_leave_the_pool(load):
    model = load(flash_attention=False, saved_cache={"ram_bytes": 1 << 24})
    for seed in range(5):
        model.ask(text(300, seed))
    assert model.backend.status().kv_used < 2 * 320
    back = model.ask(text(300, 0))
    assert (back.cached, back.finished.cache.source) == (299, "ram")


def test_sequences_that_outgrow_the_pool_are_preempted_and_finish(load):
    tight, roomy = load(context_size=256, kv_pool=256), load(context_size=256)
    prompts = [text(20, seed) for seed in range(4)]
    for result in tight.together(prompts, max_tokens=300, ignore_eos=True):
        assert result.finished.completion_tokens == 236
        scored = roomy.ask(list(result.finished.tokens), max_tokens=0, echo=True, logprobs=1).logprobs[20:]
        assert all(entry.logprob > entry.alternatives[0].logprob - 0.1 for entry in scored)
    assert tight.counter("parked") > 0


def test_without_flash_attention_an_idle_prefix_stays_if_the_running_sequence_shares_its_cells(load):
    model = load(flash_attention=False, context_size=1024)
    first, second = (text(600) + text(50, seed) for seed in (1, 2))
    model.ask(first)
    model.ask(second)
    assert model.ask(first).cached == len(first) - 1
