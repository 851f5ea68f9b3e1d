from hypothesis import given
from hypothesis import strategies as st

from backends.base import SerialBackend
from backends.call import CONGESTED_BYTES, Call
from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from tests.support.server import wait_for

DELTAS = st.builds(
    pb.Delta,
    choice=st.integers(0, 1),
    reasoning=st.sampled_from(["", "r"]),
    text=st.sampled_from(["", "t"]),
    tool_calls=st.lists(st.builds(pb.ToolCallDelta, arguments=st.just("c")), max_size=1),
)


def as_read(deltas):
    pieces = ((d.choice, d.reasoning + d.text + "".join(c.arguments for c in d.tool_calls)) for d in deltas)
    return [(choice, letter) for choice, letters in pieces for letter in letters]


@given(st.lists(DELTAS, max_size=8))
def test_joining_deltas_keeps_their_order(deltas):
    call = Call(pb.Request())
    for delta in deltas:
        call.send(pb.Event(delta=delta))
    assert as_read(event.delta for event in call.take()) == as_read(deltas)


def test_text_that_waits_travels_as_one_event():
    call = Call(pb.Request())
    for letter in "abc":
        call.send(pb.Event(delta=pb.Delta(text=letter)))
    assert call.take() == [pb.Event(delta=pb.Delta(text="abc"))]


class Fountain(SerialBackend):
    def load(self, spec, progress):
        return pb.Loaded()

    def run(self, call):
        if call.request.id == "refused":
            raise WorkerError("invalid_request", "No", "Ask for less")
        while call.request.id == "endless":
            yield pb.Event(audio=bytes(CONGESTED_BYTES))


def test_a_serial_backend_waits_for_its_reader_and_ends_every_call():
    backend = Fountain()
    endless, refused, silent = calls = [
        Call(pb.Request(id=name)) for name in ("endless", "refused", "silent")
    ]
    for call in calls:
        backend.submit(call)
    wait_for(lambda: endless.congested and not backend.status().busy)
    assert not refused.ended

    endless.cancel()

    wait_for(lambda: silent.ended)
    assert len(endless.take()) == 1
    assert [event.error.code for event in refused.take()] == ["invalid_request"]
    assert [event.WhichOneof("kind") for event in silent.take()] == ["finished"]


def test_a_backend_that_can_pause_serves_others_until_the_reader_is_back():
    backend = Fountain()
    backend.can_pause = True
    endless, silent = calls = [Call(pb.Request(id=name)) for name in ("endless", "silent")]
    for call in calls:
        backend.submit(call)
    wait_for(lambda: silent.ended and endless.phase == "paused")

    assert len(endless.take()) == 1

    wait_for(lambda: endless.congested)
    endless.cancel()
