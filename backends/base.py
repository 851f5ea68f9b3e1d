"""What a backend implements. `backends.worker` gives it a process, a socket and supervision."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator

from backends.call import Call
from backends.markers import PAUSED
from backends.protocol import worker_pb2 as pb

# Takes the phase of a load, and how much of that phase is done, from 0 to 1.
Progress = Callable[[str, float], None]
Events = Generator[pb.Event, None, None]

READER_PATIENCE_S = 1.0


class Backend(ABC):
    """A backend that schedules its own requests."""

    @abstractmethod
    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        """Called once. It may block, and raises WorkerError to refuse."""

    @abstractmethod
    def submit(self, call: Call) -> None:
        """Take on a request. This must return at once."""

    @abstractmethod
    def status(self) -> pb.Status:
        """Report progress without waiting for native code. The worker's service adds the requests."""

    def close(self) -> None:  # noqa: B027
        """Save whatever should outlive the process. Called on a clean stop, after a load."""


class SerialBackend(Backend):
    """A backend that serves one request at a time, from a generator."""

    # If true, other requests are served between two yields of one whose client has stopped reading.
    can_pause = False

    def __init__(self) -> None:
        self._turns: queue.SimpleQueue[tuple[Call, Events]] = queue.SimpleQueue()
        self._steps = 0
        self._busy = False
        threading.Thread(target=self._serve, name="backend", daemon=True).start()

    @abstractmethod
    def run(self, call: Call) -> Iterator[pb.Event]:
        """Yield `accepted`, any results, then `finished`. A cancel takes effect at the next yield."""

    def beat(self) -> None:
        """Tell the stall watchdog that work advances, in a long stretch with nothing to yield."""
        self._steps += 1

    def submit(self, call: Call) -> None:
        self._turns.put((call, self._events(call)))

    def status(self) -> pb.Status:
        return pb.Status(steps=self._steps, busy=self._busy)

    def _serve(self) -> None:
        while True:
            call, events = self._turns.get()
            try:
                self._play(call, events)
            except Exception as error:
                call.fail(error)
            self._busy = False

    def _events(self, call: Call) -> Events:
        call.phase = "running"
        yield from self.run(call)
        if not call.ended:
            # Else the client would wait for ever.
            yield pb.Event(finished=pb.Finished())

    def _play(self, call: Call, events: Events) -> None:
        self._busy = True
        self.beat()
        while not call.cancelled and (event := next(events, None)) is not None:
            call.send(event)
            self.beat()
            # A slow reader is not a stall.
            self._busy = False
            if not call.wait_for_reader(READER_PATIENCE_S if self.can_pause else None):
                threading.Thread(target=self._set_aside, args=(call, events), daemon=True).start()
                return
            self._busy = True
        events.close()

    def _set_aside(self, call: Call, events: Events) -> None:
        phase, call.phase = call.phase, PAUSED
        call.wait_for_reader()
        call.phase = phase
        self._turns.put((call, events))
