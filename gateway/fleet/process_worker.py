"""A worker that runs in a process, and the task that starts it, loads it, watches it and ends it."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from backends.markers import AUTHORIZATION, CHANNEL_OPTIONS
from backends.protocol import worker_pb2 as pb
from backends.protocol import worker_pb2_grpc as rpc
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import watchdog
from gateway.fleet.clock import Clock
from gateway.fleet.crashes import postmortem, recovery
from gateway.fleet.crashes.redact import RecentRequests
from gateway.fleet.crashes.reports import Report
from gateway.fleet.fallback.store import Fallbacks
from gateway.fleet.launch.launcher import ClusterWait, Exit, Inspection, Launch, Launcher
from gateway.fleet.memory.fit import FittedSpec
from gateway.fleet.request_state import RequestState, to_error
from gateway.fleet.streams import StreamPool, WorkerCall
from gateway.fleet.worker import Failure, Worker, WorkerCallbacks
from gateway.settings import Settings

# A clean stop leaves the worker this long to save its prompt cache.
STOP_GRACE_S = 10.0
# A broken connection nearly always means a dying process; this is how long it may take to die.
EXIT_WAIT_S = 5.0
# Even SIGKILL waits for a process that is stuck inside the kernel, but its clients must not.
KILL_WAIT_S = 10.0
PROGRESS_LOG_S = 2.0
# By this time after a worker's end, its requests no longer refer to it.
COLLECT_DELAY_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerContext:
    """What the workers of one fleet share."""

    settings: Settings
    launcher: Launcher
    fallbacks: Fallbacks
    save_report: Callable[[Report], Coroutine[Any, Any, None]]


class ProcessWorker(Worker):
    """Its own task drives it from `loading` to `gone`."""

    def __init__(
        self,
        context: WorkerContext,
        model: Model,
        fitted: FittedSpec,
        callbacks: WorkerCallbacks,
        clock: Clock,
    ) -> None:
        super().__init__(model, fitted, callbacks, clock)
        self._context = context
        self._recent = RecentRequests()
        self._logged_at = self.started_at
        self._channel: grpc.aio.Channel | None = None
        self._streams = StreamPool(lambda: self._stub.RunMany(metadata=self._metadata))
        # Set from the arrival of a request until the engine is seen to be idle.
        self._has_work = asyncio.Event()
        self._asked_to_stop = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._task = asyncio.create_task(self._supervise(), name=f"worker of {model.name}")

    def assign(self, req_state: RequestState, model: Model) -> None:
        super().assign(req_state, model)
        self._has_work.set()

    def send(self, request: pb.Request) -> WorkerCall:
        self._recent.add(request)
        return self._streams.send(request)

    async def refresh(self, timeout_s: float) -> None:
        if self.state == "ready" and self._has_work.is_set():
            await self._read_status(timeout_s)

    async def wait_for_work(self) -> None:
        await self._has_work.wait()

    async def poll(self, timeout_s: float) -> watchdog.Health:
        steps = self.status.steps
        answered = await self._read_status(timeout_s)
        # An engine that is not busy may be waiting for a slow reader, but it must accept every request.
        all_accepted = all(req_state.accepted is not None for req_state in self.requests)
        resting = answered and not self.status.busy and all_accepted
        if resting and not self.requests:
            self._has_work.clear()
            return "idle"
        return "advancing" if resting or self.status.steps != steps else "stuck"

    async def explain_broken_call(self) -> YardError:
        if self._on_failing(self._recent):
            self._disconnected.set()
        await self.gone()
        if self.failure:
            return self.failure.error
        return YardError(
            "shutting_down", f"The worker of {self.model.name!r} was stopped", "Send the request again"
        )

    async def gone(self) -> None:
        await asyncio.shield(self._task)

    def _begin_stop(self) -> None:
        self._streams.close()
        self._asked_to_stop.set()

    async def _supervise(self) -> None:
        failure = None
        try:
            failure = await self._load()
            if self.loaded_at is not None:
                failure = await self._serve()
        except YardError as error:
            failure = Failure(error)
        except Exception as error:
            log.exception("Supervising the worker of %r failed", self.model.name)
            failure = Failure(
                YardError("internal_error", f"Supervising a worker failed: {error!r}", "Please report it")
            )
        finally:
            await self._end_process(0)
            if self._channel:
                await self._channel.close()
            # An ended worker and its failed calls form reference cycles, which Python would seldom collect.
            asyncio.get_running_loop().call_later(COLLECT_DELAY_S, gc.collect)
            self._on_exit(failure)

    async def _load(self) -> Failure | None:
        """Returns None if the model has loaded, and also if the worker was asked to stop."""
        timeout_s = self._context.settings.load_timeout_s
        ending, result = await _first(
            stop=self._asked_to_stop.wait(),
            load=self._launch_and_load(),
            stall=watchdog.watch_load(self, timeout_s),
        )
        if ending == "stall":
            return await self._on_stall(timeout_s)
        if ending == "stop" or self._asked_to_stop.is_set():
            return None
        if result is None:
            return await self._on_crash()
        if result.HasField("error"):
            return await self._on_load_error(to_error(result.error))
        self._on_loaded(result.loaded)
        return None

    async def _launch_and_load(self) -> pb.LoadEvent | None:
        """The load's last event, or None if the process or the connection ended first."""
        launch = Launch.of(self.model, self.spec, self.estimate.total_bytes, self._on_progress)
        self.process, self.spec = await self._context.launcher.launch(launch)
        self._on_progress("starting", 0)
        # Fallbacks depend on the machine, which is known only now.
        fallbacks = await asyncio.to_thread(
            recovery.fallbacks_for, self.model, self.process.build_id, self._context.fallbacks
        )
        self.fallbacks = tuple(fallbacks)
        for fallback in fallbacks:
            setattr(self.spec.llama, fallback.name, False)
        # Waiting until the worker listens lets the first attempt connect, without gRPC's back-off.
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

    async def _serve(self) -> Failure | None:
        assert self.process
        settings = self._context.settings
        ending, _ = await _first(
            stop=self._asked_to_stop.wait(),
            exit=self.process.wait(),
            disconnect=self._disconnected.wait(),
            stall=watchdog.watch_steps(self, settings.stall_timeout_s),
        )
        if ending == "stop":
            await self._end_process(min(STOP_GRACE_S, settings.shutdown_grace_s))
            return None
        if ending == "stall":
            return await self._on_stall(settings.stall_timeout_s)
        return await self._on_crash()

    async def _read_status(self, timeout_s: float) -> bool:
        """False if the worker did not answer in time."""
        try:
            status = await self._stub.GetStatus(
                pb.StatusRequest(), timeout=timeout_s, metadata=self._metadata
            )
        except (grpc.RpcError, grpc.aio.UsageError):
            return False
        self._on_status(status)
        return True

    def _on_progress(self, phase: str | ClusterWait, fraction: float) -> None:
        previous_phase, moved, now = self.load_phase, fraction != self.load_fraction, self._clock.now()
        self._set_load_phase(phase, fraction)
        if self.load_phase != previous_phase or (moved and now - self._logged_at >= PROGRESS_LOG_S):
            slow = now - self.started_at >= PROGRESS_LOG_S
            level = logging.INFO if slow else logging.DEBUG
            log.log(
                level, "Loading %r: %s, %.0f%%", self.model.name, self.load_phase, self.load_fraction * 100
            )
            self._logged_at = now
            self._callbacks.on_change(self)

    async def _on_crash(self) -> Failure:
        assert self.process
        self._on_failing(self._recent)
        try:
            exit = await asyncio.wait_for(self.process.wait(), EXIT_WAIT_S)
        except TimeoutError:
            exit = await self._end_process(0)
            exit = Exit(
                log=f"{exit.log}\nIt dropped its connection, so it was killed.", node_lost=exit.node_lost
            )
        return await self._diagnose(exit)

    async def _on_stall(self, timeout_s: float) -> Failure:
        if self.process is None:
            remedy = "Check with `ray status` that a node has the memory for it, or raise LOAD_TIMEOUT"
            if self.cluster_wait is ClusterWait.JOINING:
                remedy = "Check RAY_ADDRESS, and that the head is running"
            raise YardError(
                "model_load_failed",
                f"The start of {self.model.name!r} made no progress for {timeout_s:g} s ({self.load_phase})",
                remedy,
            )
        self._on_failing(self._recent)
        # Taking its stack wakes a suspended worker, which must not go on to answer.
        for req_state in self.requests:
            req_state.cancel_call()
        stuck = await self.process.inspect()
        exit = await self._end_process(0)
        return await self._diagnose(exit, None if exit.node_lost else stuck, timeout_s)

    async def _on_load_error(self, error: YardError) -> Failure:
        if error.code not in ("model_load_failed", "internal_error"):
            return Failure(error)
        return await self._diagnose(await self._end_process(0), load_error=error)

    async def _diagnose(
        self,
        exit: Exit,
        stuck: Inspection | None = None,
        timeout_s: float = 0,
        load_error: YardError | None = None,
    ) -> Failure:
        """Find the cause, decide on a fallback, and save the crash report."""
        snapshot = self.snapshot()
        # Redacting the log compares it with every recent prompt, which can take a while.
        outcome = await asyncio.to_thread(postmortem.examine, snapshot, exit, stuck, timeout_s, load_error)
        plan = await asyncio.to_thread(recovery.after_crash, snapshot, exit, outcome, self._context.fallbacks)
        outcome = plan.amend(outcome)
        await self._context.save_report(outcome.report)
        # In both cases, the next worker will not meet the same cause.
        error = outcome.error.with_retryable(exit.node_lost or bool(plan.disabled))
        return Failure(error, outcome.report["diagnosis"], plan)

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


async def _first(**coroutines: Coroutine[Any, Any, Any]) -> tuple[str, Any]:
    """Give the name and result of the first to end, and cancel the rest. The first named wins a tie."""
    tasks = {name: asyncio.create_task(coroutine) for name, coroutine in coroutines.items()}
    try:
        await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        return next((name, task.result()) for name, task in tasks.items() if task.done())
    finally:
        for task in tasks.values():
            task.cancel()
