"""Workers with no process and a clock that a test moves, for testing the fleet's decisions."""

import asyncio
from dataclasses import dataclass
from unittest.mock import Mock

from backends.markers import PAUSED
from backends.protocol import worker_pb2 as pb
from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.fleet.crashes.recovery import Recovery
from gateway.fleet.worker import Failure, Worker
from gateway.machine import Memory
from gateway.settings import Settings
from tests.support.server import SCRIPTED, ServerFolder


def find_model(folder, name, **config):
    """Write a config, and read it as the gateway would."""
    server = ServerFolder(folder)
    server.add_model(name, backend="scripted", **config)
    backends = dict([SCRIPTED.split(":", 1)])
    return Catalog(
        Settings(models_path=server.models, state_path=server.state, python_backends=backends)
    ).find(name)


@dataclass
class FakeTimer:
    due_at: float
    callback: object

    def cancel(self):
        self.callback = None


class FakeClock:
    def __init__(self):
        self._now, self._timers = 1000.0, []

    def now(self):
        return self._now

    def call_later(self, delay_s, callback):
        self._timers.append(FakeTimer(self._now + delay_s, callback))
        return self._timers[-1]

    def advance(self, seconds):
        """Let time pass, and run the timers that fall due, in order."""
        end = self._now + seconds
        while due := [timer for timer in self._timers if timer.callback and timer.due_at <= end]:
            timer = min(due, key=lambda timer: timer.due_at)
            self._timers.remove(timer)
            self._now = timer.due_at
            timer.callback()
        self._now = end


class FakeLauncher:
    """Like a cluster's, it leaves memory out of the plan, so only MAX_LOADED_MODELS causes evictions."""

    local = False

    def memory(self):
        return Memory(2**40, 2**40)


class FakeCall:
    def __init__(self):
        self._events, self.received = asyncio.Queue(), False

    def emit(self, **event):
        self.received = True
        self._events.put_nowait(pb.Event(**event))

    def cancel(self):
        self._events.put_nowait(None)

    async def read(self):
        return await self._events.get()


class FakeWorker(Worker):
    """The real state machine. The test plays the part of the process."""

    def __init__(self, *args):
        super().__init__(*args)
        self.calls, self._exited = [], asyncio.Event()

    def progress(self, phase):
        self._set_load_phase(phase, 0)
        self._callbacks.on_change(self)

    def finish_load(self):
        self.process = Mock(resident_bytes=lambda: 0)
        self._on_loaded(pb.Loaded())

    def pause(self, req_state):
        self._on_status(pb.Status(requests=[pb.RequestStatus(id=req_state.request.id, phase=PAUSED)]))

    def exit(self, failure=None):
        self._on_exit(failure)
        self._exited.set()
        for call in self.calls:
            call.cancel()

    def crash(self, diagnosis="sigsegv", **recovery):
        self._on_failing()
        error = YardError("worker_crashed", f"The worker died ({diagnosis})", "Try again")
        self.exit(Failure(error, diagnosis, Recovery(**recovery)))

    def send(self, request):
        self.calls.append(FakeCall())
        return self.calls[-1]

    async def refresh(self, timeout_s):
        """The status changes only through `pause`."""

    async def explain_broken_call(self):
        await self.gone()
        return self.failure.error

    async def gone(self):
        await self._exited.wait()

    def _begin_stop(self):
        """It stays `stopping` until the test calls `exit`."""


class FakeWorkers(list):
    """A worker factory that lists the workers it has started."""

    def __call__(self, *args):
        self.append(FakeWorker(*args))
        return self[-1]
