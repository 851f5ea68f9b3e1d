"""One request as a backend sees it: the channel between its thread and the gRPC stream."""

import logging
import threading
import traceback
from collections.abc import Callable

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb

# More unsent bytes than this mean that the client has stopped reading.
CONGESTED_BYTES = 64 * 1024

log = logging.getLogger(__name__)


class Call:
    """Safe to use from any thread. Send `accepted`, any results, then `finished`; or `fail`."""

    def __init__(self, request: pb.Request, notify: Callable[[], object] = lambda: None) -> None:
        self.request = request
        self.cancelled = False
        # The backend keeps these three current, for /admin/requests and the usage of a cancelled request.
        self.phase = "queued"
        self.completion_tokens = 0
        self.cached_tokens = 0
        # The backend may raise this while it prepares the request, so that the watchdog sees progress.
        self.beats = 0
        # The backend may set this to learn of a cancel, or of the end of congestion.
        self.on_change: Callable[[], object] = lambda: None
        self._notify = notify
        self._changed = threading.Condition()
        self._unsent: list[pb.Event] = []
        self._unsent_bytes = 0
        self._ended = False
        self._is_held = False

    @property
    def congested(self) -> bool:
        """True while the backend should produce nothing more for this call."""
        return self._unsent_bytes > CONGESTED_BYTES

    @property
    def urgent(self) -> bool:
        """True when the unsent events must not wait for more."""
        return self._ended or self.congested

    def send(self, event: pb.Event) -> None:
        """Queue an event without blocking. Plain deltas that wait together are joined."""
        with self._changed:
            was_empty, was_urgent = not self._unsent, self.urgent
            self._ended |= event.WhichOneof("kind") in ("finished", "error")
            self._unsent_bytes += event.ByteSize()
            if was_empty or not join_deltas(self._unsent[-1], event):
                self._unsent.append(event)
            is_due = (was_empty and not self._is_held) or (self.urgent and not was_urgent)
        if is_due:
            self._notify()

    @property
    def ended(self) -> bool:
        return self._ended

    def fail(self, error: Exception) -> None:
        self.send(pb.Event(error=describe(error)))

    def wait_for_reader(self, timeout_s: float | None = None) -> bool:
        """Block while congested; false if time ran out. The gateway cancels a client that never reads."""
        with self._changed:
            return self._changed.wait_for(lambda: self.cancelled or not self.congested, timeout_s)

    def take(self) -> list[pb.Event]:
        with self._changed:
            was_congested = self.congested
            events, self._unsent, self._unsent_bytes = self._unsent, [], 0
            self._changed.notify_all()
        if was_congested:
            self.on_change()
        return events

    def hold(self) -> None:
        """Until `release`, only urgent events wake the sender. The worker's throttle calls both."""
        with self._changed:
            self._is_held = True

    def release(self) -> None:
        with self._changed:
            self._is_held = False
            is_due = bool(self._unsent)
        if is_due:
            self._notify()

    def cancel(self) -> None:
        with self._changed:
            self.cancelled = True
            self._changed.notify_all()
        self.on_change()


def describe(error: Exception) -> pb.Error:
    """Word any exception for the client; one that nobody foresaw is logged with its stack."""
    if isinstance(error, WorkerError):
        return error.to_proto()
    # Its message may quote the request, and the log goes into crash reports.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Unexpected %s:\n%s", type(error).__name__, frames.rstrip())
    return pb.Error(
        code="internal_error",
        cause=f"The worker failed with {type(error).__name__}: {error}",
        remedy="This is a bug; please report it with the server's log under DEBUG=true",
    )


def join_deltas(earlier: pb.Event, later: pb.Event) -> bool:
    """Append `later` to `earlier` if a reader could not tell the difference, and return whether it was."""
    if not (earlier.HasField("delta") and later.HasField("delta")):
        return False
    first, second = earlier.delta, later.delta
    # Readers take a delta's fields in order, so a join may not move text ahead of a tool call.
    if first.choice != second.choice or first.tool_calls or (first.text and second.reasoning):
        return False
    reasoning, text = first.reasoning + second.reasoning, first.text + second.text
    first.MergeFrom(second)
    first.reasoning, first.text = reasoning, text
    return True
