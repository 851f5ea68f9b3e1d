"""The scheduler's decisions, with workers that have no process and a clock that the test moves."""

from functools import cache, partial
from itertools import count
from unittest.mock import Mock

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet.launch.launcher import ClusterWait
from gateway.fleet.request_state import RequestState
from gateway.fleet.scheduler import Scheduler
from gateway.keys.caller import ANONYMOUS, Caller, Limits
from gateway.settings import Settings
from tests.support.fake_fleet import FakeClock, FakeLauncher, FakeWorkers, find_model

SWAP_WAIT_S, COOLDOWN_S = 30, 60


class Harness:
    def __init__(self, folder, **settings):
        self.clock, self.started, self.observer = FakeClock(), FakeWorkers(), Mock()
        self.model, self._ids = cache(partial(find_model, folder)), count()
        settings = Settings(swap_wait_s=SWAP_WAIT_S, crash_cooldown_s=COOLDOWN_S, **settings)
        self.scheduler = Scheduler(settings, FakeLauncher(), self.observer, self.started, self.clock)

    def ask(self, name, job="generate", keep_alive_s=None, caller=ANONYMOUS, **config):
        self.clock.advance(0.01)
        request = pb.Request(id=str(next(self._ids)), **{job: {}})
        req_state = RequestState(self.model(name, **config), request, keep_alive_s, self.clock, caller)
        self.scheduler.submit(req_state)
        return req_state

    def run(self, name, **config):
        """A request that is running, on a worker that has just loaded."""
        req_state = self.ask(name, **config)
        self.started[-1].finish_load()
        assert req_state in self.started[-1].requests
        return req_state

    def finish(self, req_state):
        self.scheduler.release(req_state, succeeded=True)

    def crash(self, worker, *args, **recovery):
        worker.crash(*args, **recovery)
        for req_state in list(worker.requests):
            self.scheduler.release(req_state)

    def states(self):
        return [(worker.model.name, worker.state) for worker in self.scheduler.workers]


@pytest.fixture
def harness(tmp_path):
    return partial(Harness, tmp_path)


def test_waiting_models_are_loaded_in_the_order_in_which_they_were_asked_for(harness):
    fleet = harness(max_loaded_models=1)
    running = fleet.run("a")
    waiting = {name: fleet.ask(name) for name in ("c", "b")}

    for name in waiting:
        fleet.finish(running)
        assert [state for _, state in fleet.states()] == ["stopping"]
        fleet.started[-1].exit()
        assert fleet.states() == [(name, "loading")]
        fleet.started[-1].finish_load()
        running = waiting[name]
        assert fleet.started[-1].requests == {running}
    assert [call.args for call in fleet.observer.worker_evicted.mock_calls] == [("a", "room"), ("c", "room")]


def test_a_busy_model_gives_way_after_the_swap_wait_and_then_goes_behind_the_other(harness):
    fleet = harness(max_loaded_models=1)
    first, other = fleet.run("a"), fleet.ask("b")
    fleet.clock.advance(SWAP_WAIT_S - 1)
    in_time = fleet.ask("a")
    fleet.clock.advance(1)
    too_late = fleet.ask("a")
    assert fleet.started[0].requests == {first, in_time}

    fleet.finish(first)
    assert fleet.states() == [("a", "ready")]
    fleet.finish(in_time)
    fleet.started[0].exit()
    assert fleet.states() == [("b", "loading")]

    fleet.started[1].finish_load()
    fleet.finish(other)
    fleet.started[1].exit()
    fleet.started[2].finish_load()
    assert fleet.started[2].requests == {too_late}


def test_a_model_stops_giving_way_when_the_other_is_no_longer_wanted(harness):
    fleet = harness(max_loaded_models=1)
    fleet.run("a")
    other = fleet.ask("b")
    fleet.clock.advance(SWAP_WAIT_S + 1)
    held = fleet.ask("a")
    assert held not in fleet.started[0].requests

    fleet.scheduler.release(other)
    assert held in fleet.started[0].requests


def test_the_least_recently_used_model_is_evicted_and_a_pinned_one_never(harness):
    fleet = harness(max_loaded_models=3)
    fleet.finish(fleet.run("pinned", pinned=True))
    recent = fleet.run("recent")
    fleet.finish(fleet.run("old"))
    fleet.clock.advance(1)
    fleet.finish(recent)

    fleet.ask("new")
    assert fleet.states() == [("pinned", "ready"), ("recent", "ready"), ("old", "stopping")]


@pytest.mark.parametrize(
    ("phase", "other_state"), [(ClusterWait.UNPLACED, "stopping"), ("waiting for a node", "ready")]
)
def test_a_full_cluster_evicts_a_model_but_the_same_words_from_a_backend_do_not(harness, phase, other_state):
    fleet = harness()
    fleet.finish(fleet.run("a"))
    fleet.ask("b")
    fleet.started[1].progress(phase)
    assert fleet.states() == [("a", other_state), ("b", "loading")]
    assert fleet.started[1].snapshot().load_phase == "waiting for a node"


def test_an_idle_worker_stops_after_the_keep_alive_of_its_last_request(harness):
    fleet = harness()
    req_state = fleet.run("a", keep_alive_s=10)
    fleet.clock.advance(100)
    fleet.finish(req_state)
    fleet.clock.advance(9.9)
    assert fleet.states() == [("a", "ready")]
    fleet.clock.advance(0.2)
    assert fleet.states() == [("a", "stopping")]


def test_an_edited_config_lets_running_requests_finish_on_the_old_worker(harness):
    fleet = harness()
    old, new = fleet.run("a", parallel=2), fleet.run("a", parallel=3)
    assert [worker.requests for worker in fleet.started] == [{old}, {new}]
    fleet.finish(old)
    assert fleet.states() == [("a", "stopping"), ("a", "ready")]


def crash_in_a_row(fleet, delays):
    """Crash a worker, and then each that follows, checking how long each of those had to wait."""
    fleet.run("a")
    for delay_s in delays:
        fleet.crash(fleet.started[-1])
        fleet.ask("a")
        if delay_s:
            fleet.clock.advance(delay_s - 0.02)
            assert fleet.states() == []
            fleet.clock.advance(0.02)
        assert fleet.states() == [("a", "loading")]
        fleet.started[-1].finish_load()


def test_restarts_back_off_until_a_crash_loop_refuses_requests_for_the_cooldown(harness):
    fleet = harness()
    crash_in_a_row(fleet, [0, 0.25, 0.75, 1.75])
    fleet.crash(fleet.started[-1])

    error = fleet.ask("a").error
    assert "crash loop: it failed 5 times" in error.cause and "sigsegv" in error.cause
    assert error.retry_after_s == COOLDOWN_S
    fleet.clock.advance(COOLDOWN_S)
    fleet.run("a")


def test_a_finished_request_resets_the_back_off(harness):
    fleet = harness()
    crash_in_a_row(fleet, [0, 0.25, 0.75])
    fleet.finish(*fleet.started[-1].requests)
    fleet.crash(fleet.started[-1])
    fleet.run("a")


def test_a_failed_load_fails_the_requests_that_wait_for_it(harness):
    fleet = harness()
    waiting = [fleet.ask("a"), fleet.ask("a")]
    fleet.crash(fleet.started[0], "damaged_weights")
    assert ["damaged_weights" in each.error.cause for each in waiting] == [True, True]
    assert fleet.states() == []


def test_a_crash_with_a_fallback_restarts_at_once_and_keeps_the_waiting_requests(harness):
    fleet = harness()
    waiting = fleet.ask("a")
    for _ in range(6):
        fleet.crash(fleet.started[-1], "sigill", disabled=("repack",))
        assert fleet.states() == [("a", "loading")]
    fleet.started[-1].finish_load()
    assert fleet.started[-1].requests == {waiting}


def test_replicas_start_on_demand_once_the_first_has_loaded_and_share_the_work(harness):
    fleet = harness()
    ask = partial(fleet.ask, "a", replicas=2)
    first = ask()
    second = ask()
    assert fleet.states() == [("a", "loading")]
    fleet.started[0].finish_load()
    fleet.started[1].finish_load()

    third = ask()
    assert [worker.requests for worker in fleet.started] == [{first, second}, {third}]


def test_one_request_at_a_time_needs_no_replica(harness):
    fleet = harness()
    fleet.finish(fleet.run("a", replicas=2))
    fleet.ask("a", replicas=2)
    assert fleet.states() == [("a", "ready")]


def test_a_replica_that_fails_to_load_fails_no_request(harness):
    fleet = harness()
    first, second = fleet.run("a", replicas=2, parallel=1), fleet.ask("a", replicas=2, parallel=1)
    fleet.crash(fleet.started[1])
    fleet.finish(first)
    assert second.error is None and fleet.started[0].requests == {second}


def test_a_replica_on_a_lost_node_is_replaced_though_no_request_waits(harness):
    fleet = harness()
    fleet.finish(fleet.run("a"))
    fleet.crash(fleet.started[0], "node_lost")
    assert fleet.states() == [("a", "loading")]


def test_a_full_queue_refuses_a_request_of_any_model_until_a_place_is_free(harness):
    fleet = harness(max_queue=1)
    fleet.run("b", parallel=1)
    running, _ = fleet.run("a", parallel=1), fleet.ask("a", parallel=1)

    with pytest.raises(YardError, match="1 requests are waiting") as refused:
        fleet.ask("b", parallel=1)
    assert (refused.value.code, refused.value.retry_after_s) == ("queue_full", 1)

    fleet.scheduler.release(*fleet.scheduler.queues["b"].waiting)
    fleet.finish(running)
    assert fleet.ask("b", parallel=1).error is None


def test_requests_that_a_loading_worker_has_slots_for_do_not_fill_the_queue(harness):
    fleet = harness(max_queue=0)
    assert [fleet.ask("a", parallel=2).waits_for_load for _ in range(2)] == [True, True]
    with pytest.raises(YardError, match="queue is full"):
        fleet.ask("a", parallel=2)


def test_a_requeued_request_goes_first_even_if_the_queue_is_full(harness):
    fleet = harness(max_queue=1)
    running, waiting = fleet.run("a", parallel=1), fleet.ask("a", parallel=1)
    fleet.started[0].crash()
    fleet.scheduler.requeue(running)
    fleet.started[1].finish_load()
    assert [worker.requests for worker in fleet.started] == [set(), {running}]
    assert list(fleet.scheduler.queues["a"].waiting) == [waiting]


def test_a_requeued_request_is_queued_until_its_new_worker_accepts_it(harness):
    fleet = harness()
    running = fleet.run("a")
    running.on_event(pb.Event(accepted=pb.Accepted(prompt_tokens=5)))
    assert running.progress() == ("prefill", 0)
    fleet.started[0].crash()
    fleet.scheduler.requeue(running)
    fleet.started[1].request_status = {}
    fleet.started[1].finish_load()
    assert running.progress() == ("queued", 0)


def test_counting_tokens_does_not_wait_for_a_slot(harness):
    fleet = harness()
    running, _ = fleet.run("a", parallel=1), fleet.ask("a", parallel=1)
    counting = fleet.ask("a", job="tokenize", parallel=1)
    assert fleet.started[0].requests == {running, counting}


def test_counting_tokens_takes_no_slot_from_a_chat(harness):
    fleet = harness()
    fleet.run("a", job="tokenize", parallel=1)
    counts = [fleet.ask("a", job="tokenize", parallel=1) for _ in range(20)]
    assert fleet.ask("a", parallel=1) in fleet.started[0].requests
    assert counts[-1] not in fleet.started[0].requests


def test_a_flooded_model_gives_its_next_free_slot_to_another_key(harness):
    fleet, ann, bob = harness(), Caller("ann", "a"), Caller("bob", "b")
    running = fleet.run("a", caller=ann, parallel=1)
    flood = [fleet.ask("a", caller=ann, parallel=1) for _ in range(5)]
    short = fleet.ask("a", caller=bob, parallel=1)
    for expected in (short, *flood):
        fleet.finish(running)
        assert fleet.started[0].requests == {expected}
        running = expected


def test_a_full_queue_refuses_the_newest_request_of_the_key_with_the_most(harness):
    fleet, ann, bob = harness(max_queue=3), Caller("ann", "a"), Caller("bob", "b")
    fleet.run("a", caller=ann, parallel=1)
    flood = [fleet.ask("a", caller=ann, parallel=1) for _ in range(3)]
    first = fleet.ask("a", caller=bob, parallel=1)
    assert [each.error and each.error.code for each in (*flood, first)] == [None, None, "queue_full", None]
    with pytest.raises(YardError, match="queue is full"):
        fleet.ask("a", caller=bob, parallel=1)


def test_a_key_runs_no_more_requests_than_its_limit_across_models(harness):
    fleet, ann = harness(), Caller("ann", "a", limits=Limits(max_parallel=1))
    fleet.run("b")
    running = fleet.run("a", caller=ann)
    held, other = fleet.ask("b", caller=ann), fleet.ask("b")
    assert (held.settled.is_set(), other.settled.is_set()) == (False, True)
    fleet.finish(running)
    assert held in fleet.started[0].requests


def test_a_request_that_pauses_for_its_reader_frees_its_slot(harness):
    fleet = harness()
    running, waiting = fleet.run("a", parallel=1), fleet.ask("a", parallel=1)
    fleet.started[0].pause(running)
    assert fleet.started[0].requests == {running, waiting}


def test_a_snapshot_keeps_what_was_in_flight_at_the_crash(harness):
    fleet = harness()
    running = fleet.run("a")
    before = fleet.started[0].snapshot()
    fleet.crash(fleet.started[0])

    after = fleet.started[0].snapshot()
    assert (before.state, before.active_requests) == ("ready", 1)
    assert (after.state, after.active_requests) == ("gone", 0)
    assert [each["id"] for each in after.at_failure.requests] == [running.id]
