"""What a backend implements. `backends.worker` gives it a process, a socket and supervision."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from backends.call import Call
from backends.protocol import worker_pb2 as pb

# Takes the phase of a load, and how much of that phase is done, from 0 to 1.
Progress = Callable[[str, float], None]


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
        """Report progress without waiting for native code. The shell adds the requests."""

    def close(self) -> None:  # noqa: B027
        """Save whatever should outlive the process. Called on a clean stop, after a load."""


class SerialBackend(Backend):
    """A backend that serves one request at a time, from a generator."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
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
        self._calls.put(call)

    def status(self) -> pb.Status:
        return pb.Status(steps=self._steps, busy=self._busy)

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            try:
                if not call.cancelled:
                    self._play(call)
            except Exception as error:
                call.fail(error)
            self._busy = False

    def _play(self, call: Call) -> None:
        self._busy = True
        self.beat()
        call.phase = "running"
        for event in self.run(call):
            call.send(event)
            self.beat()
            # A slow reader is not a stall.
            self._busy = False
            call.wait_for_reader()
            self._busy = True
            if call.cancelled:
                return
        if not call.ended:
            # Else the client would wait for ever.
            call.send(pb.Event(finished=pb.Finished()))
