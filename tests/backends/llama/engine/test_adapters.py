"""LoRA adapters that each request chooses."""

import pytest

from backends.llama.engine import adapters
from backends.llama.engine.adapters import TURN_S, AdapterRotation
from backends.llama.engine.model_runner import ModelRunner
from tests.support.tiny_models import write_tiny_lora

PROMPT = list(range(260, 350))
SECOND, NEITHER = [{"id": 1, "scale": 1}], [{"id": 0, "scale": 0}]


@pytest.fixture
def both(tmp_path):
    paths = [str(write_tiny_lora(tmp_path / f"{seed}.gguf", seed=seed)) for seed in (1, 2)]
    return [{"path": paths[0], "scale": 1}, {"path": paths[1], "scale": 0}]


def test_sets_take_turns_and_a_newcomer_waits_for_those_before_it():
    rotation, a, b, c = AdapterRotation(), None, (1.0,), (2.0,)
    steps = [([a], 0), ([a, b], 0.5), ([a, b], 1.1), ([c, a, b], 1.5), ([c, a, b], 2.2), ([c, a, b], 3.3)]
    assert [rotation.choose(wanted, turns * TURN_S) for wanted, turns in steps] == [a, a, b, b, a, c]
    assert rotation.others_wait
    assert (rotation.choose([a], 3.4 * TURN_S), rotation.others_wait) == (a, False)


def test_requests_together_match_models_loaded_with_their_adapters(load, both, monkeypatch):
    settings = {"logprobs": 0, "ignore_eos": True, "max_tokens": 6}
    alone = [load(adapters=each).ask(PROMPT, **settings) for each in (both[:1], [both[1] | {"scale": 1}], [])]
    assert len({result.text for result in alone}) == 3
    model, execute, batches = load(adapters=both, speculation=False), ModelRunner.execute, []

    def record(runner, batch):
        batches.append({chunk.sequence.job.lora for chunk in batch.chunks})
        return execute(runner, batch)

    monkeypatch.setattr(ModelRunner, "execute", record)
    monkeypatch.setattr(adapters, "TURN_S", 0)
    endless = model.start(PROMPT[::-1], ignore_eos=True, max_tokens=400)
    started = [model.start(PROMPT, lora=lora, **settings) for lora in ([], SECOND, NEITHER)]
    for pending, expected in zip(started, alone, strict=True):
        pending.result().assert_same_as(expected)
    endless.result()
    assert all(len(scales) == 1 for scales in batches)
    assert batches[-1] == {None}


def test_a_cached_prefix_serves_only_its_own_adapters(load, both, tmp_path):
    prompt = PROMPT * 4
    saved = {"directory": str(tmp_path / "cache"), "disk_bytes": 1 << 26, "ram_bytes": 1 << 26}
    first = load(adapters=both, saved_cache=saved)
    cold = [first.ask(prompt, lora=lora, logprobs=0) for lora in ([], SECOND)]
    assert [result.cached for result in cold] == [0, 0]
    assert first.ask(prompt, lora=SECOND).cached == len(prompt) - 1
    first.close()
    second = load(adapters=both, saved_cache=saved)
    assert second.ask(prompt, lora=NEITHER).cached == 0
    # Spelling out the config's scales is the same as leaving them out.
    for lora, expected in zip(([{"id": 0, "scale": 1}], SECOND), cold, strict=True):
        result = second.ask(prompt, lora=lora, logprobs=0)
        assert result.cached == len(prompt) - 1
        result.assert_same_as(expected)
