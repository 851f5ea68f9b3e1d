"""Which requests go to the next worker when theirs dies."""

import asyncio
from unittest.mock import Mock

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet import Fleet
from gateway.fleet.request_state import MAX_ATTEMPTS, MAX_FALLBACK_ATTEMPTS
from gateway.settings import Settings
from tests.support.fake_fleet import FakeClock, FakeLauncher, FakeWorkers, find_model

ACCEPTED, DELTA, FINISHED = {"accepted": {}}, {"delta": {"text": "Hi"}}, {"finished": {}}
FALLBACK = {"disabled": ("repack",)}


async def settle():
    """Nothing here waits for real time, so a few turns of the loop let every task run until it blocks."""
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
def play(tmp_path):
    """Send one request. Each worker in turn emits its events, and then crashes if it has a recovery."""

    async def scenario(scripts):
        workers, clock = FakeWorkers(), FakeClock()
        fleet = Fleet(Settings(state_path=tmp_path), Mock(), FakeLauncher(), workers, clock)
        texts = []

        async def client():
            async with fleet.run(find_model(tmp_path, "a"), pb.Request(generate={})) as reply:
                async for event in reply:
                    texts.append(event.delta.text)

        task = asyncio.create_task(client())
        for events, recovery in scripts:
            await settle()
            clock.advance(2)
            workers[-1].finish_load()
            await settle()
            for event in events:
                workers[-1].calls[0].emit(**event)
            if recovery is not None:
                workers[-1].crash(**recovery)
        await settle()
        assert task.done() and len(workers) == len(scripts) and fleet.requests() == []
        (record,) = fleet.recent()
        error = task.exception()
        assert record["outcome"] == (error.code if isinstance(error, YardError) else "ok")
        return texts, record["outcome"]

    return lambda *scripts: asyncio.run(scenario(scripts))


@pytest.mark.parametrize(("events", "recovery"), [([], {}), ([], FALLBACK), ([ACCEPTED], FALLBACK)])
def test_a_request_is_retried_if_its_worker_never_saw_it_or_falls_back(play, events, recovery):
    assert play((events, recovery), ([ACCEPTED, DELTA, FINISHED], None)) == (["Hi"], "ok")


def test_a_request_that_may_have_caused_the_crash_is_not_retried(play):
    assert play(([ACCEPTED], {})) == ([], "worker_crashed")


def test_a_request_with_results_is_not_retried_even_after_a_fallback(play):
    assert play(([ACCEPTED, DELTA], FALLBACK)) == (["Hi"], "worker_crashed")


@pytest.mark.parametrize(("recovery", "attempts"), [({}, MAX_ATTEMPTS), (FALLBACK, MAX_FALLBACK_ATTEMPTS)])
def test_retries_end(play, recovery, attempts):
    assert play(*[([], recovery)] * attempts) == ([], "worker_crashed")


def test_a_first_result_counts_as_the_acceptance(play):
    assert play(([DELTA, FINISHED], None)) == (["Hi"], "ok")
