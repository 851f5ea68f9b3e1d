"""Who gets a sequence id, and where a prompt is cut into steps."""

import pytest

from backends import call
from backends.errors import WorkerError
from backends.llama.native.context import Context
from backends.llama.sampling.sampler import Sampler
from tests.support.server import wait_for


def test_the_sequences_of_a_client_that_stops_reading_hold_up_no_others(load, monkeypatch):
    monkeypatch.setattr(call, "CONGESTED_BYTES", 20_000)
    model = load(kv_pool=8192)
    stuck = model.start([300] * 20, n=64, max_tokens=40, logprobs=3, ignore_eos=True)
    wait_for(lambda: stuck.call.congested and not model.backend.status().busy)
    other = model.start([301] * 20, n=3)
    wait_for(lambda: other.call.ended)
    assert other.result().finished.completion_tokens == 3 * 8
    assert stuck.result().finished.completion_tokens == 64 * 40


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1, "seed": 3}])
def test_a_repeat_from_the_cache_has_the_very_same_logits(load, settings):
    model = load(speculation=False)
    first, again = (model.ask(list(range(260, 324)), logprobs=0, **settings) for _ in range(2))
    assert again.cached == 63
    again.assert_same_as(first, tolerance=0)


@pytest.mark.parametrize(("part", "method"), [(Context, "_process"), (Sampler, "sample")])
def test_a_failed_step_ends_its_request_and_caches_nothing(load, monkeypatch, part, method):
    model, prompt, original = load(), [300] * 20, getattr(part, method)

    def fail(*arguments):
        original(*arguments)
        raise WorkerError("internal_error", "It broke", "Try again")

    with monkeypatch.context() as patch:
        patch.setattr(part, method, fail)
        with pytest.raises(WorkerError, match="It broke"):
            model.ask(prompt)
    again = model.ask(prompt)
    assert (again.cached, again.text) == (0, load().ask(prompt).text)
