from itertools import pairwise

from backends.call import CONGESTED_BYTES, Call
from backends.call_progress import CallProgress
from backends.protocol import worker_pb2 as pb


def rises(open_calls, engine_is_busy=False):
    """Whether the count rises at each of three polls, between which a quick call has come and gone."""
    progress = CallProgress()
    counts = []
    for _ in range(4):
        progress.ended += 1
        counts.append(progress.steps(open_calls(), engine_is_busy))
    return {later > earlier for earlier, later in pairwise(counts)}


def call():
    return Call(pb.Request())


def test_a_stream_of_quick_calls_is_progress():
    assert rises(list) == rises(lambda: [call()]) == {True}


def test_they_hide_neither_a_busy_engine_nor_an_older_call():
    hung = call()
    assert rises(lambda: [call()], engine_is_busy=True) == rises(lambda: [hung, call()]) == {False}


def test_a_long_preparation_is_progress_while_it_beats():
    long = call()

    def beating():
        long.beats += 1
        return [long]

    assert rises(beating) == {True}


def test_a_slow_reader_is_not_waited_for():
    unread = call()
    unread.send(pb.Event(delta=pb.Delta(text="a" * (CONGESTED_BYTES + 1))))
    assert rises(lambda: [unread, call()]) == {True}
