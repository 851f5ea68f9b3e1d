import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.call import CONGESTED_BYTES, Call
from backends.protocol import worker_pb2 as pb
from backends.throttle import EAGER_MESSAGES, Throttle, hold_seconds
from tests.backends.test_call import DELTAS, as_read


def text(piece, choice=0):
    return pb.Event(delta=pb.Delta(text=piece, choice=choice))


class Worker:
    """A throttle whose timers the test fires. `woken` lists the calls that asked to be sent."""

    def __init__(self):
        self.throttle, self.timers, self.woken = Throttle(), [], []

    def call_later(self, _seconds, callback, *arguments):
        self.timers.append(lambda: callback(*arguments))

    def open(self, **generate):
        call = Call(pb.Request(generate={"stream": True} | generate), lambda: self.woken.append(call))
        self.throttle.open(call)
        return call

    def sent(self):
        woken, self.woken = self.woken, []
        return [event for call in woken for event in self.throttle.take(call)]

    def fire(self):
        self.timers.pop(0)()
        return self.sent()


@pytest.fixture
def worker(monkeypatch):
    worker = Worker()
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: worker)
    return worker


@pytest.fixture
def held(worker):
    """Two streams that have sent their first text."""
    calls = [worker.open(), worker.open()]
    for call in calls:
        call.send(pb.Event(accepted=pb.Accepted()))
        assert len(worker.sent()) == 1
        call.send(text("first"))
        assert worker.sent() == [text("first")]
    return calls


@pytest.mark.parametrize(
    ("streamed", "streams", "sent", "seconds"),
    [(True, 1, 1, 0), (True, 1, 6, 0.06), (True, 2, 1, 0.085), (True, 1000, 1, 0.3), (False, 1, 1, 0.5)],
)
def test_the_hold_grows_with_the_streams(streamed, streams, sent, seconds):
    assert hold_seconds(streamed, streams, sent) == pytest.approx(seconds)


def test_a_lone_stream_starts_token_by_token(worker):
    call = worker.open()
    for number in range(EAGER_MESSAGES + 1):
        call.send(text("a"))
        assert worker.sent() == ([text("a")] if number < EAGER_MESSAGES else [])


def test_one_timer_sends_the_held_text_of_all_streams(worker, held):
    for piece in "abc":
        for call in held:
            call.send(text(piece))
    assert (worker.woken, len(worker.timers)) == ([], 1)
    assert worker.fire() == [text("abc")] * 2


def test_text_after_a_pause_is_not_held(worker, held):
    assert worker.fire() == []
    held[0].send(text("late"))
    assert worker.sent() == [text("late")]


@pytest.mark.parametrize(
    "last",
    [pb.Event(finished=pb.Finished()), pb.Event(error=pb.Error()), pb.Event(audio=bytes(CONGESTED_BYTES))],
    ids=["finished", "error", "congested"],
)
def test_an_urgent_event_ends_the_hold(worker, held, last):
    held[0].send(text("a"))
    held[0].send(last)
    assert worker.sent() == [text("a"), last]


def test_an_unstreamed_reply_does_not_lengthen_the_hold_of_a_stream(worker):
    whole, stream = calls = [worker.open(stream=False), worker.open()]
    for call in calls:
        call.send(text("first"))
    worker.sent()
    whole.send(text("whole"))
    stream.send(text("stream"))
    assert [worker.fire(), worker.fire()] == [[text("whole")], [text("stream")]]


def test_choices_that_take_turns_send_one_message_each(worker):
    call = worker.open(n=2)
    for piece in "abc":
        for choice in range(2):
            call.send(text(piece, choice))
    assert worker.sent() == [text("abc", 0), text("abc", 1)]
    # Two choices count as two streams, so they do not start token by token.
    call.send(text("d"))
    assert worker.sent() == []


@given(st.lists(DELTAS, max_size=8))
def test_joining_keeps_the_order_within_each_choice(deltas):
    def by_choice(deltas):
        return sorted(as_read(deltas), key=lambda pair: pair[0])

    call = Call(pb.Request(generate={"n": 2}))
    for delta in deltas:
        call.send(pb.Event(delta=delta))
    call.send(pb.Event(finished=pb.Finished()))
    *events, last = Throttle().take(call)
    assert last.HasField("finished")
    assert by_choice(event.delta for event in events) == by_choice(deltas)


@pytest.mark.parametrize(("characters", "is_held"), [(100, True), (10_000, False)])
def test_a_small_embedding_request_sends_its_events_together(worker, characters, is_held):
    call = Call(pb.Request(embed={"inputs": [{"text": "a" * characters}]}), lambda: worker.woken.append(call))
    worker.throttle.open(call)
    call.send(pb.Event(accepted=pb.Accepted()))
    assert len(worker.sent()) == (0 if is_held else 1)
    call.send(pb.Event(vectors=pb.Vectors()))
    call.send(pb.Event(finished=pb.Finished()))
    assert len(worker.sent()) == (3 if is_held else 2)
