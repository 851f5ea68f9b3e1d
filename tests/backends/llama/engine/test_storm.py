"""Seeded mixes of every kind of request on a pool that is far too small."""

import random

import pytest

from backends.llama.costs import StepCosts
from tests.support.server import wait_for
from tests.support.tiny_models import RECURRENT, WINDOWED

SCHEMA = {"type": "array", "items": {"enum": ["red apple", "blue apple"]}, "minItems": 3, "maxItems": 9}
KINDS = [
    {},
    {"n": 9, "temperature": 1},
    {"schema": SCHEMA, "n": 2},
    {"echo": True, "logprobs": 2, "n": 3},
    {"logit_bias": {300: 30, 301: 30}, "temperature": 1},
    {"scope": "another key"},
]


@pytest.mark.parametrize("architecture", ["llama", RECURRENT, WINDOWED])
@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.slow
def test_every_admitted_request_ends_well(load, tiny, tmp_path, monkeypatch, architecture, seed):
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: 0.01 + tokens / 1000)
    chance = random.Random(seed)
    model = load(
        tiny(architecture),
        context_size=256,
        kv_pool=256,
        batch=[7, 64, 512][seed % 3],
        saved_cache={"directory": str(tmp_path), "ram_bytes": 200_000, "disk_bytes": 600_000},
    )
    stems = [chance.choices(range(260, 350), k=250) for _ in range(3)]
    for _ in range(3):
        requests = []
        for _ in range(10):
            prompt = [*chance.choice(stems)[: chance.randrange(250)], chance.randrange(260, 350)]
            settings = chance.choice(KINDS) | {"max_tokens": chance.choice([0, 1, 20, 60])}
            requests.append((model.start(prompt, **settings), settings))
        for pending, settings in requests:
            if chance.random() < 0.2:
                pending.call.cancel()
                continue
            result = pending.result()
            ended = sorted(delta.choice for delta in result.deltas if delta.finish_reason)
            assert ended == list(range(settings.get("n", 1)))
            assert result.cached <= result.finished.prompt_tokens <= len(result.finished.tokens) <= 256
            assert model.backend.status().kv_used <= 256
    wait_for(lambda: not model.backend.status().busy)
    # No cell has leaked: a request can still have the whole pool.
    assert model.ask([259] * 255).finished.completion_tokens == 1
