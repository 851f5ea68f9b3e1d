"""A request's record has times for the phases that ran, however it ended."""

from unittest.mock import Mock

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.fleet.request_state import RequestState
from tests.support.fake_fleet import FakeClock, find_model


@pytest.mark.parametrize(
    ("steps", "phases"),
    [
        (0, {"queue": 1000}),
        (1, {"queue": 1000, "load": 1000}),
        (2, {"queue": 2000, "load": 1000}),
        (3, {"queue": 1000, "load": 1000, "prefill": 2000}),
        (4, {"queue": 1000, "load": 1000, "prefill": 2000, "decode": 1000}),
        (5, {"queue": 1005, "load": 1000, "prefill": 7, "decode": 9}),
    ],
)
def test_a_generation_ends_after_each_step(tmp_path, steps, phases):
    clock = FakeClock()
    state = RequestState(find_model(tmp_path, "m"), pb.Request(generate=pb.Generate()), None, clock)
    worker = Mock(started_at=clock.now() + 1, loaded_at=clock.now() + 2, request_status={})
    life = [
        lambda: state.on_waiting(for_load=True),
        lambda: state.on_assigned(worker),
        lambda: state.on_event(pb.Event(accepted=pb.Accepted())),
        lambda: state.on_event(pb.Event(delta=pb.Delta(text="a"))),
        lambda: state.on_event(pb.Event(finished=pb.Finished(queue_ms=5, prefill_ms=7, decode_ms=9))),
    ]
    for step in life[:steps]:
        clock.advance(1)
        step()
    clock.advance(1)
    record = state.record("cancelled")
    assert record["phases"] == phases
    assert all(record[f"{name}_ms"] == phases.get(name, 0) for name in ("queue", "load", "prefill", "decode"))
    assert record["total_ms"] == 1000 * (steps + 1)
    assert record["ended_at"] - record["started_at"] == pytest.approx(steps + 1, abs=0.5)


def test_another_job_that_is_cancelled_has_neither_prefill_nor_decode(tmp_path):
    clock = FakeClock()
    state = RequestState(find_model(tmp_path, "m"), pb.Request(draw=pb.Draw()), None, clock)
    state.on_assigned(Mock(started_at=0, loaded_at=1, request_status={}))
    clock.advance(2)
    assert state.record("cancelled")["phases"] == {"queue": 0, "run": 2000}
