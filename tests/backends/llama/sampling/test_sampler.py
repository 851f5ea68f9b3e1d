"""DRY, XTC and the order of the samplers, on given logits and in the engine."""

import json

import numpy as np
import pytest

from backends.llama.costs import StepCosts
from backends.llama.sampling.dry import Dry
from backends.llama.sampling.sampler import Sampler
from backends.llama.tokens import pack
from backends.protocol import worker_pb2 as pb
from tests.support.direct import NO_SHORTCUTS

A, B, C, D = range(300, 304)
STRICT = {"dry_multiplier": 1000, "dry_penalty_last_n": -1, "dry_sequence_breakers": "[]"}


@pytest.fixture
def vocabulary(load):
    return load().backend._preprocessor._vocabulary


@pytest.mark.parametrize(
    ("history", "settings", "expected"),
    [
        ([A, B, C, A, B], {}, {C: -2}),
        ([A, B, C, D, A, B, C], {}, {D: -3.5}),
        ([A, B, C, D, A, B, C], {"dry_base": 3, "dry_allowed_length": 1}, {D: -18}),
        ([A, B, C, A, B], {"dry_allowed_length": 3}, {}),
        ([A, B, C, A, B], {"dry_penalty_last_n": 4}, {}),
        ([A, B, C, A, B], {"dry_penalty_last_n": 0}, {}),
        ([A, B, C, *range(100, 170), A, B], {}, {}),
        ([A, B, C, *range(100, 170), A, B], {"dry_penalty_last_n": -1}, {C: -2}),
        ([A, B, C, -(2**60), A, B], {}, {C: -2}),
    ],
)
def test_the_dry_penalty(vocabulary, history, settings, expected):
    # The result is the same whether or not the sampler saw the history grow.
    for lengths in ([len(history)], range(1, len(history) + 1)):
        dry = Dry(pb.Sampling(dry_multiplier=2, dry_sequence_breakers="[]", **settings), vocabulary)
        for length in lengths:
            dry.penalise(logits := np.zeros(vocabulary.size, np.float32), pack(history[:length]))
        assert {token: logits[token] for token in np.flatnonzero(logits)} == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {A, B, C, D}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15}, {C, D}),
        ({"xtc_probability": 1, "xtc_threshold": 0.6}, {A, B, C, D}),
        ({"xtc_probability": 1, "temperature": 0}, {A}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "top_k": 1}, {A}),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "top_k": 1, "samplers": ["xtc", "top_k"]}, {C}),
        ({"min_p": 0.6, "temperature": 100}, {A, B}),
        ({"min_p": 0.6, "temperature": 100, "samplers": ["temperature", "min_p"]}, {A, B, C, D}),
    ],
)
def test_the_tokens_that_can_be_drawn(vocabulary, settings, expected):
    logits = np.full(vocabulary.size, -np.inf, np.float32)
    logits[[A, B, C, D]] = np.log([0.4, 0.3, 0.2, 0.1])
    sampler = Sampler(pb.Sampling(seed=1, **settings), vocabulary, 0, 0)
    assert {sampler.sample(logits, pack(), None) for _ in range(200)} == expected


def test_dry_ends_a_loop(load):
    model, settings = load(), {"max_tokens": 12, "logit_bias": {A: 50, B: 50, C: 50}}

    def repeats(**more):
        tokens = model.ask([D], **settings, **more).finished.tokens
        runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
        return len(runs) - len(set(runs))

    assert repeats() > 0 == repeats(**STRICT)


def test_speculation_and_other_choices_change_nothing(load, monkeypatch):
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: 1.0)
    prompt = [A, B, C] * 20
    settings = STRICT | {"dry_multiplier": 0.5, "dry_allowed_length": 8, "max_tokens": 40, "n": 3}
    settings |= {"logit_bias": {A: 40}, "temperature": 1, "seed": 3, "xtc_probability": 0.5}
    fast, plain = (load(**keys).ask(prompt, **settings) for keys in ({}, NO_SHORTCUTS))
    assert fast.finished.accepted_draft_tokens > 0
    assert [fast.text_of(index) for index in range(3)] == [plain.text_of(index) for index in range(3)]
    assert set(fast.finished.tokens[len(prompt) :]) != {A}


def test_a_grammar_overrules_both(load):
    schema = {"enum": ["abababababab", "cdcdcdcdcdcd"]}
    settings = STRICT | {"temperature": 1, "xtc_probability": 1, "max_tokens": 40}
    for keys in ({}, NO_SHORTCUTS):
        assert json.loads(load(**keys).ask("abab cdcd", schema=schema, **settings).text) in schema["enum"]
