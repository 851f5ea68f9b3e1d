"""Sampling, log probabilities, grammars and drafts, on tiny models."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends import call
from backends.errors import WorkerError
from backends.llama.costs import StepCosts
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.sampling.sampler import likeliest
from tests.support.direct import NO_SHORTCUTS
from tests.support.server import wait_for
from tests.support.tiny_models import ARCHITECTURES, RECURRENT, WINDOWED

PROMPT = "the red apple"
RANDOM = {"temperature": 1.5, "max_tokens": 24, "ignore_eos": True}
FORM = {
    "type": "object",
    "properties": {"favourite_colour": {"enum": ["red", "blue"]}, "mark": {"const": "🦙é漢"}},
    "required": ["favourite_colour", "mark"],
    "additionalProperties": False,
}

pytestmark = pytest.mark.slow


def reply(result):
    return list(result.finished.tokens[result.finished.prompt_tokens :])


@given(st.integers(0, 100), st.integers(1, 5000), st.integers(1, 60), st.floats(0, 1))
def test_the_quick_selection_misses_no_likely_token(seed, size, count, banned):
    random = np.random.default_rng(seed)
    logits = random.normal(size=size).astype(np.float32)
    logits[random.random(size) < banned] = -np.inf
    best = {token for token in np.argsort(-logits)[:count] if logits[token] > -np.inf}
    assert best <= set(likeliest(logits, count))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_generates(load, tiny, architecture):
    result = load(tiny(architecture)).ask(PROMPT, ignore_eos=True)
    assert (result.finished.completion_tokens, result.finish_reason) == (8, "length")


@pytest.mark.parametrize("batch", [1, 3, 64, 4096])
def test_any_batch_size_reads_a_full_context(load, batch):
    prompts = [[token] * 511 for token in (260, 261)]
    expected = load().together(prompts, logprobs=0)
    for result, other in zip(load(batch=batch).together(prompts, logprobs=0), expected, strict=True):
        assert result.finished.completion_tokens == 1
        result.assert_same_as(other)


@pytest.mark.parametrize("sampler", [{}, {"top_k": 40, "top_p": 0.95}, {"mirostat": 1}, {"mirostat": 2}])
def test_a_seed_repeats_a_reply_and_choices_differ(load, sampler):
    model = load()
    first, again, other = (
        model.ask(PROMPT, n=2, seed=seed, **RANDOM, **sampler) for seed in (2**40, 2**40, -7)
    )
    assert (first.text, first.text_of(1)) == (again.text, again.text_of(1))
    assert len({first.text, first.text_of(1), other.text}) == 3
    assert model.ask(PROMPT, **RANDOM, **sampler).text != model.ask(PROMPT, seed=-1, **RANDOM, **sampler).text


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_narrowest_settings_are_greedy(load, narrow):
    model = load()
    assert model.ask(PROMPT, **{"temperature": 2} | narrow).text == model.ask(PROMPT).text


def test_samples_follow_the_models_distribution(load):
    result = load().ask(PROMPT, n=600, max_tokens=1, temperature=1, top_k=3, seed=1, logprobs=3)
    drawn = Counter(result.logprobs_of(choice)[0].token for choice in range(600))
    weights = {entry.token: math.exp(entry.logprob) for entry in result.logprobs[0].alternatives}
    expected = {token: 600 * weight / sum(weights.values()) for token, weight in weights.items()}
    assert dict(drawn) == pytest.approx(expected, abs=40)


def test_logit_bias_forces_and_bans_but_leaves_logprobs_alone(load):
    model = load()
    plain = model.ask(PROMPT, logprobs=1)
    favourite = plain.logprobs[0].token
    assert favourite not in reply(model.ask(PROMPT, logit_bias={favourite: -100}))
    forced = model.ask(PROMPT, logit_bias={300: 100}, logprobs=1)
    assert reply(forced) == [300] * 8
    assert forced.logprobs[0].alternatives[0].token == favourite


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 50}, {"presence_penalty": 50}, {"repeat_penalty": 99}]
)
def test_penalties_stop_repeats(load, penalty):
    model, settings = load(), {"max_tokens": 12, "logit_bias": {300: 20}}
    assert len(set(reply(model.ask(PROMPT, **settings)))) < 4
    assert len(set(reply(model.ask(PROMPT, **settings, **penalty)))) == 12
    assert len(set(reply(model.ask(PROMPT, **settings, **penalty, repeat_last_n=0)))) < 4


def test_the_end_token_stops_a_reply_unless_it_is_ignored(load):
    model = load()
    ended = model.ask(PROMPT, logit_bias={2: 100})
    assert (ended.text, ended.finish_reason) == ("", "stop")
    assert model.ask(PROMPT, logit_bias={2: 100}, ignore_eos=True).finish_reason == "length"


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(load):
    model = load(batch=32)
    made = model.ask(PROMPT, logprobs=2, **RANDOM | {"max_tokens": 150, "seed": 1})
    scored = model.ask(list(made.finished.tokens), n=2, echo=True, logprobs=2, max_tokens=0)
    for entries in (scored.logprobs, scored.logprobs_of(1)):
        assert [entry.token for entry in entries] == list(made.finished.tokens)
        assert not entries[0].HasField("logprob")
        ours, theirs = ([entry.logprob for entry in each] for each in (entries[-150:], made.logprobs))
        assert ours == pytest.approx(theirs, abs=0.05)
    assert "log probabilities" in scored.finished.cache.reason


@pytest.mark.parametrize("architecture", ["llama", RECURRENT])
def test_forced_tokens_share_a_step(load, tiny, architecture):
    model, steps = load(tiny(architecture), speculation=False), []
    for logprobs in (None, 0):
        before = model.backend.status().steps
        result = model.ask(PROMPT, schema=FORM, max_tokens=200, logprobs=logprobs)
        assert (json.loads(result.text)["mark"], result.finish_reason) == ("🦙é漢", "stop")
        assert (result.finished.forced_tokens > 0) == (logprobs is None)
        steps.append(model.backend.status().steps - before)
    assert steps[0] <= 4 < 40 <= steps[1]


def test_the_limit_cuts_forced_tokens_too(load):
    result = load().ask(PROMPT, schema=FORM, max_tokens=5)
    assert (result.finished.completion_tokens, result.finish_reason) == (5, "length")


def test_a_grammar_outranks_bans(load):
    bans = dict.fromkeys(range(3, 360), -math.inf)
    result = load(jump_forward=False).ask(
        PROMPT, schema={"type": "boolean"}, logit_bias=bans, ignore_eos=True
    )
    assert result.text in ("true", "false")


def test_a_grammar_that_will_not_compile_is_refused(load):
    with pytest.raises(WorkerError) as refusal:
        load().ask(PROMPT, schema={"type": "string", "pattern": "^[a-$"})
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", "response_format")
    assert "%json" not in refusal.value.cause


def test_an_object_with_hundreds_of_optional_properties_is_followed(load):
    properties = {f"key{number}": {"type": "null"} for number in range(600)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    assert load().ask(PROMPT, schema=schema, max_tokens=30).text.startswith("{")


@pytest.mark.parametrize("architecture", ["llama", WINDOWED])
@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": 1},
        {"temperature": 1, "seed": 3},
        {"temperature": 1, "seed": 3, "frequency_penalty": 0.1, "logprobs": 0},
    ],
)
def test_drafts_change_no_token(load, tiny, free_drafts, architecture, settings):
    settings = {"max_tokens": 120, "logit_bias": {300: 30, 301: 30, 302: 30}} | settings
    drafted = load(tiny(architecture)).ask(PROMPT, **settings)
    assert 0 < drafted.finished.accepted_draft_tokens < drafted.finished.drafted_tokens
    drafted.assert_same_as(load(tiny(architecture), **NO_SHORTCUTS).ask(PROMPT, **settings))


def test_drafts_run_through_forced_tokens(load, free_drafts):
    schema = {"type": "array", "items": FORM, "minItems": 5, "maxItems": 5}
    drafted = load().ask(PROMPT, schema=schema, max_tokens=400)
    assert drafted.finished.accepted_draft_tokens > 0
    assert drafted.text == load(speculation=False).ask(PROMPT, schema=schema, max_tokens=400).text


def test_a_draft_model_is_used_while_it_is_right_and_dropped_when_it_is_not(load, tiny, monkeypatch):
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: 9.0 + tokens)
    settings = {"max_tokens": 200, "ignore_eos": True, "presence_penalty": 0.001}
    plain = load(**NO_SHORTCUTS).ask(PROMPT, **settings)
    right, wrong = (load(draft_model=str(tiny(seed=seed))).ask(PROMPT, **settings) for seed in (0, 1))
    assert right.text == wrong.text == plain.text
    assert right.finished.accepted_draft_tokens > 150
    assert wrong.finished.drafted_tokens < right.finished.drafted_tokens * 1.5


def test_a_recurrent_model_without_snapshots_never_drafts(load, tiny, free_drafts):
    model = load(tiny(RECURRENT), draft_model=str(tiny()))
    assert "draft_model is ignored" in model.loaded.warnings[0]
    assert model.ask(PROMPT, max_tokens=40, logit_bias={300: 100}).finished.drafted_tokens == 0


def test_a_client_that_stops_reading_pauses_only_itself_and_gives_up_its_cells(load, monkeypatch):
    monkeypatch.setattr(call, "CONGESTED_BYTES", 2000)
    model = load(kv_pool=512)
    stuck = model.start([300] * 200, max_tokens=300, logprobs=3, ignore_eos=True)
    wait_for(lambda: stuck.call.congested and not model.backend.status().busy)
    paused_at = stuck.call.completion_tokens
    assert model.ask([301] * 500).finished.completion_tokens == 8
    assert stuck.call.completion_tokens == paused_at < 300
    assert stuck.result().finished.completion_tokens == 300


@pytest.mark.parametrize("architecture", ["llama", WINDOWED])
def test_a_long_step_gives_way_to_a_new_request_and_leaves_no_trace(load, tiny, monkeypatch, architecture):
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: tokens / 500)
    model, prompt, beat, short = load(tiny(architecture)), list(range(260, 350)) * 5, LongPrefill._beat, []

    def arrive_in_mid_step(long_prefill):
        if long_prefill.beats == 20 and not short:
            short.append(model.start(PROMPT, max_tokens=1))
            wait_for(long_prefill.should_abort)
        return beat(long_prefill)

    monkeypatch.setattr(LongPrefill, "_beat", arrive_in_mid_step)
    result = model.ask(prompt, logprobs=0)
    assert model.counter("interrupted") == 1
    assert short[0].call.ended
    result.assert_same_as(load(tiny(architecture), batch=32).ask(prompt, logprobs=0))


def test_a_cancelled_leader_leaves_its_followers_to_go_on(load):
    model, prompt = load(batch=2), [300] * 500
    leader, follower = model.start(prompt), model.start([*prompt, 301])
    wait_for(lambda: "prefill" in (leader.call.phase, follower.call.phase) or leader.call.ended)
    leader.call.cancel()
    assert follower.result().text == load().ask([*prompt, 301]).text
