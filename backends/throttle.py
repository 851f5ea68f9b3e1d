"""Decides when a worker sends generated text to the gateway, for every backend.

Each message costs the worker and the gateway CPU time that the model could use. So after a call has sent
text, its next deltas are held for a moment and leave as one message. The first text and the end of a reply
are never held. A small embedding or reranking request sends all its events as one message.
"""

import asyncio

from backends.call import Call, join_deltas
from backends.protocol import worker_pb2 as pb

# A lone stream is held this long. Each further stream, or choice of one, adds to the hold, up to the maximum.
HOLD_S, HOLD_PER_STREAM_S, MAX_HOLD_S = 0.06, 0.025, 0.3
# A lone stream starts token by token: this many of its messages are not held.
EAGER_MESSAGES = 6
# Nobody reads an unstreamed reply before its end.
UNSTREAMED_HOLD_S = 0.5
# A larger request sends `accepted` at once, so that a crash report has its count of tokens.
SMALL_REQUEST_BYTES = 2048


def hold_seconds(streamed: bool, streams: int, messages_sent: int) -> float:
    """The longest that a call's next text may wait, now that it has sent `messages_sent` with text."""
    if not streamed:
        return UNSTREAMED_HOLD_S
    if streams == 1 and messages_sent < EAGER_MESSAGES:
        return 0
    return min(MAX_HOLD_S, HOLD_S + HOLD_PER_STREAM_S * (streams - 1))


class Throttle:
    """One for each worker. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        # The open calls, each with the number of messages with text that it has sent.
        self._messages_sent: dict[Call, int] = {}
        # Streamed calls share one timer and unstreamed ones another, so the loop wakes once for all of them.
        self._held: dict[bool, list[Call]] = {}
        self._streams = 0

    def open(self, call: Call) -> None:
        self._messages_sent[call] = 0
        self._streams += call.request.generate.n or 1
        request = call.request
        if request.WhichOneof("job") in ("embed", "rerank") and request.ByteSize() <= SMALL_REQUEST_BYTES:
            self._hold(call)

    def close(self, call: Call) -> None:
        del self._messages_sent[call]
        self._streams -= call.request.generate.n or 1

    def take(self, call: Call) -> list[pb.Event]:
        """Return the events to send now. If they include text, hold what the backend sends next."""
        events = call.take()
        if any(event.HasField("delta") for event in events) and not call.ended:
            self._messages_sent[call] += 1
            self._hold(call)
        return _join_by_choice(events) if call.request.generate.n > 1 else events

    def _hold(self, call: Call) -> None:
        streamed = call.request.generate.stream
        if not (seconds := hold_seconds(streamed, self._streams, self._messages_sent[call])):
            return
        if streamed not in self._held:
            self._held[streamed] = []
            asyncio.get_running_loop().call_later(seconds, self._release, streamed)
        self._held[streamed].append(call)
        call.hold()

    def _release(self, streamed: bool) -> None:
        for call in self._held.pop(streamed):
            call.release()


def _join_by_choice(events: list[pb.Event]) -> list[pb.Event]:
    """The choices of a request take turns token by token, so `Call` finds no neighbouring deltas to join."""
    joined = []
    latest: dict[int, pb.Event] = {}
    for event in events:
        if not event.HasField("delta"):
            latest.clear()
        elif (earlier := latest.get(event.delta.choice)) and join_deltas(earlier, event):
            continue
        else:
            latest[event.delta.choice] = event
        joined.append(event)
    return joined
