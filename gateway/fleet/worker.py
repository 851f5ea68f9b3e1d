"""One worker's life: starting, loading, serving, and its end, asked for or not."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import grpc

from backends.markers import AUTHORIZATION, CHANNEL_OPTIONS, PAUSED
from backends.protocol import worker_pb2 as pb
from backends.protocol import worker_pb2_grpc as rpc
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import views, watchdog
from gateway.fleet.affinity import PrefixIndex
from gateway.fleet.crashes import postmortem, recovery
from gateway.fleet.crashes.redact import RecentRequests, text_of
from gateway.fleet.crashes.reports import Report
from gateway.fleet.fallback.store import Fallback, Fallbacks
from gateway.fleet.launch.launcher import JOINING, Exit, Inspection, Launch, Launcher, Process
from gateway.fleet.memory.fit import FittedSpec
from gateway.fleet.request_state import RequestState, to_error
from gateway.settings import Settings

State = Literal["loading", "ready", "stopping", "gone"]

# Time to save the prompt cache on a clean stop.
STOP_GRACE_S = 10.0
# A broken connection nearly always means a dying process; this is how long it may take to die.
EXIT_WAIT_S = 5.0
# Even SIGKILL waits for a process that is stuck inside the kernel, but its clients must not.
KILL_WAIT_S = 10.0
PROGRESS_LOG_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """What a worker needs of the fleet."""

    settings: Settings
    launcher: Launcher
    fallbacks: Fallbacks
    # Called after each change of state or of load phase.
    on_change: Callable[["Worker"], None]
    on_free_slot: Callable[[], None]
    keep_report: Callable[[Report], Coroutine[Any, Any, None]]


class Worker:
    """Its own task drives it from `loading` to `gone`; others only ask it to `stop`."""

    def __init__(self, model: Model, fitted: FittedSpec, around: Surroundings) -> None:
        self.model = model
        self.spec = fitted.spec
        self.estimate = fitted.estimate
        self.state: State = "loading"
        self.process: Process | None = None
        self.loaded = pb.Loaded()
        # Why it runs without some optional CPU paths.
        self.fallbacks: list[Fallback] = []
        self.placement = views.placement(self)
        self.load_phase, self.load_fraction = "starting", 0.0
        self.status = pb.Status()
        self.request_status: Mapping[str, pb.RequestStatus] = {}
        # Requests that hold no slot while they wait for their readers.
        self.paused = 0
        self.started_at = self.last_used_at = time.monotonic()
        self.loaded_at: float | None = None
        self.has_work = asyncio.Event()
        # Why it ended, unless it was asked to; and what it was doing then.
        self.failure: YardError | None = None
        self.report: Report | None = None
        self.recovery = recovery.Recovery()
        self.last_activity = "loading"
        self.last_requests: list[dict[str, Any]] = []
        # What its log must not repeat in a report.
        self.last_texts: list[str] = []
        self._recent = RecentRequests()
        # The scheduler owns these.
        self.requests: set[RequestState] = set()
        self.prefixes = PrefixIndex()
        self.keep_alive_s = model.keep_alive_s
        # Why it takes no more requests, and stops after the last.
        self.retired: str | None = None
        self._around = around
        self._stamps = _stamps(model.files)
        self._logged_at = self.started_at
        self._channel: grpc.aio.Channel | None = None
        self._asked_to_stop = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._life = asyncio.create_task(self._live(), name=f"worker of {model.name}")

    @property
    def slots(self) -> int:
        return self.loaded.parallel or self.spec.parallel or 1

    @property
    def stays_for_ever(self) -> bool:
        return self.model.pinned or not 0 <= self.keep_alive_s < math.inf

    @property
    def expires_at(self) -> float:
        """When it may be unloaded for being idle, on the monotonic clock."""
        if self.requests or self.state != "ready" or self.stays_for_ever:
            return math.inf
        return self.last_used_at + self.keep_alive_s

    @property
    def falls_back(self) -> bool:
        """It crashed in a path that the next worker does without."""
        return bool(self.recovery.disabled)

    def files_changed(self) -> bool:
        return _stamps(self.model.files) != self._stamps

    def send(self, request: pb.Request) -> "grpc.aio.UnaryStreamCall[pb.Request, pb.Event]":
        self._recent.add(request)
        return self._stub.Run(request, metadata=self._metadata)

    async def refresh(self, timeout_s: float) -> bool:
        """Read the worker's status. False if it did not answer in time."""
        try:
            self.status = await self._stub.GetStatus(
                pb.StatusRequest(), timeout=timeout_s, metadata=self._metadata
            )
        except (grpc.RpcError, grpc.aio.UsageError):
            return False
        self.request_status = {request.id: request for request in self.status.requests}
        before, self.paused = self.paused, sum(request.phase == PAUSED for request in self.status.requests)
        if self.paused > before:
            self._around.on_free_slot()
        return True

    def stop(self) -> None:
        """Safe to call at any time, and twice. `gone` waits for the effect."""
        if self.state in ("loading", "ready"):
            self.state = "stopping"
            self._asked_to_stop.set()

    async def gone(self) -> None:
        await asyncio.shield(self._life)

    async def explain_broken_call(self) -> YardError:
        """A call ended without its last event: wait for the worker's end, and say what it was."""
        if self.state == "ready":
            self._withdraw()
            self._disconnected.set()
        await self.gone()
        return self.failure or YardError(
            "shutting_down", f"The worker of {self.model.name!r} was stopped", "Send the request again"
        )

    async def _live(self) -> None:
        try:
            if await self._load():
                await self._serve()
        except YardError as error:
            self.failure = error
        except Exception as error:
            log.exception("Supervising the worker of %r failed", self.model.name)
            self.failure = YardError(
                "internal_error", f"Supervising a worker failed: {error!r}", "Please report it"
            )
        finally:
            await self._end_process(0)
            if self._channel:
                await self._channel.close()
            self.state = "gone"
            self._around.on_change(self)

    async def _load(self) -> bool:
        timeout_s = self._around.settings.load_timeout_s
        ending, result = await _first(
            stop=self._asked_to_stop.wait(),
            load=self._launch_and_load(),
            stall=watchdog.watch_load(self, timeout_s),
        )
        if ending == "stall":
            await self._on_stall(timeout_s)
        elif ending == "stop" or self._asked_to_stop.is_set():
            return False
        elif result is None:
            await self._on_crash()
        elif result.HasField("error"):
            await self._on_refusal(to_error(result.error))
        else:
            self._on_loaded(result.loaded)
            return True
        return False

    async def _launch_and_load(self) -> pb.LoadEvent | None:
        """The load's last event, or None if the process or the connection ended first."""
        launch = Launch.of(self.model, self.spec, self.estimate.total_bytes, self._on_progress)
        self.process, self.spec = await self._around.launcher.launch(launch)
        self._on_progress("starting", 0)
        # Only now is it known on which machine it runs.
        self.fallbacks = await asyncio.to_thread(
            recovery.fallbacks_for, self.model, self.process.build_id, self._around.fallbacks
        )
        for fallback in self.fallbacks:
            setattr(self.spec.llama, fallback.name, False)
        # The worker says when it listens, so the first attempt connects and nothing backs off.
        if (address := await self.process.address()) is None:
            return None
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = rpc.WorkerStub(self._channel)
        self._metadata = ((AUTHORIZATION, self.process.secret),) if self.process.secret else None
        with suppress(grpc.RpcError):
            async for event in self._stub.Load(self.spec, metadata=self._metadata):
                if not event.HasField("progress"):
                    return event
                self._on_progress(event.progress.phase, event.progress.fraction)
        return None

    async def _serve(self) -> None:
        assert self.process
        settings = self._around.settings
        ending, _ = await _first(
            stop=self._asked_to_stop.wait(),
            exit=self.process.wait(),
            disconnect=self._disconnected.wait(),
            stall=watchdog.watch_steps(self, settings.stall_timeout_s),
        )
        if ending == "stop":
            await self._end_process(min(STOP_GRACE_S, settings.shutdown_grace_s))
        elif ending == "stall":
            await self._on_stall(settings.stall_timeout_s)
        else:
            await self._on_crash()

    def _on_progress(self, phase: str, fraction: float) -> None:
        changed, moved, now = phase != self.load_phase, fraction != self.load_fraction, time.monotonic()
        self.load_phase, self.load_fraction = phase, fraction if 0 <= fraction <= 1 else 0
        if changed or (moved and now - self._logged_at >= PROGRESS_LOG_S):
            slow = now - self.started_at >= PROGRESS_LOG_S
            level = logging.INFO if slow else logging.DEBUG
            log.log(level, "Loading %r: %s, %.0f%%", self.model.name, phase, self.load_fraction * 100)
            self._logged_at = now
            self._around.on_change(self)

    def _on_loaded(self, loaded: pb.Loaded) -> None:
        self.loaded = loaded
        self.placement = views.placement(self)
        self.loaded_at = self.last_used_at = time.monotonic()
        self.state = "ready"
        self._around.on_change(self)

    async def _on_crash(self) -> None:
        assert self.process
        self._withdraw()
        try:
            exit = await asyncio.wait_for(self.process.wait(), EXIT_WAIT_S)
        except TimeoutError:
            exit = await self._end_process(0)
            exit = Exit(
                log=f"{exit.log}\nIt dropped its connection, so it was killed.", node_lost=exit.node_lost
            )
        await self._file(exit)

    async def _on_stall(self, timeout_s: float) -> None:
        if self.process is None:
            remedy = "Check with `ray status` that a node has the memory for it, or raise LOAD_TIMEOUT"
            raise YardError(
                "model_load_failed",
                f"The start of {self.model.name!r} made no progress for {timeout_s:g} s ({self.load_phase})",
                "Check RAY_ADDRESS, and that the head is running" if self.load_phase == JOINING else remedy,
            )
        self._withdraw()
        # Taking its stack wakes a suspended worker, which must not go on to answer.
        for req_state in self.requests:
            req_state.cancel_call()
        stuck = await self.process.inspect()
        exit = await self._end_process(0)
        await self._file(exit, None if exit.node_lost else stuck, timeout_s)

    async def _on_refusal(self, refusal: YardError) -> None:
        if refusal.code not in ("model_load_failed", "internal_error"):
            raise refusal
        await self._file(await self._end_process(0), refusal=refusal)

    def _withdraw(self) -> None:
        """Take no more requests, and note those in flight before their clients leave."""
        if self.state == "ready":
            self.last_activity = views.activity(self)
            self.last_requests = [
                req_state.describe() | {"request_bytes": req_state.request.ByteSize()}
                for req_state in self.requests
            ]
            self.last_texts = [*self._recent, *(text_of(req_state.request) for req_state in self.requests)]
            self.state = "stopping"

    async def _file(
        self,
        exit: Exit,
        stuck: Inspection | None = None,
        timeout_s: float = 0,
        refusal: YardError | None = None,
    ) -> None:
        # Comparing the log with long prompts takes a while.
        outcome = await asyncio.to_thread(postmortem.examine, self, exit, stuck, timeout_s, refusal)
        fallbacks = self._around.fallbacks
        self.recovery = await asyncio.to_thread(recovery.after_crash, self, exit, outcome, fallbacks)
        outcome = self.recovery.amend(outcome)
        self.report, self.failure = outcome.report, outcome.error
        await self._around.keep_report(outcome.report)

    async def _end_process(self, grace_s: float) -> Exit:
        if self.process is None:
            return Exit()
        try:
            async with asyncio.timeout(grace_s + KILL_WAIT_S):
                await self.process.stop(grace_s)
                return await self.process.wait()
        except TimeoutError:
            log.error(
                "Process %d outlives SIGKILL; it may be stuck in a disk or GPU driver", self.process.pid
            )
            return Exit()


async def _first(**rivals: Coroutine[Any, Any, Any]) -> tuple[str, Any]:
    """The name and result of the first to end, the earlier named in a tie. The rest are cancelled."""
    tasks = {name: asyncio.create_task(rival) for name, rival in rivals.items()}
    try:
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        return next((name, task.result()) for name, task in tasks.items() if task.done())
    finally:
        for task in tasks.values():
            task.cancel()


def _stamps(files: tuple[Path, ...]) -> list[tuple[int, int]]:
    stamps = []
    for path in files:
        with suppress(OSError):
            stat = path.stat()
            stamps.append((stat.st_size, stat.st_mtime_ns))
    return stamps
