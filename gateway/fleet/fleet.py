"""The fleet as the rest of the gateway uses it."""

import asyncio
import itertools
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Mapping, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import devices, views
from gateway.fleet.accounting import Accounting
from gateway.fleet.clock import Clock, SystemClock
from gateway.fleet.crashes import reports
from gateway.fleet.fallback.store import Fallbacks
from gateway.fleet.history import History
from gateway.fleet.launch.launcher import Launcher
from gateway.fleet.launch.local import LocalLauncher
from gateway.fleet.memory.gpu import has_gpu_build
from gateway.fleet.observer import Observer
from gateway.fleet.process_worker import ProcessWorker, WorkerContext
from gateway.fleet.reply import Reply
from gateway.fleet.request_state import RequestState
from gateway.fleet.scheduler import PlannedContexts, Scheduler
from gateway.fleet.worker import Worker, WorkerFactory
from gateway.keys.caller import ANONYMOUS, Caller, key_removed
from gateway.settings import Settings

RECENT_REQUESTS = 100
# Stands between a request's id and the number of one of its prompts. No client's id holds it.
PART_MARK = "~"
# A status page must not wait for a frozen worker.
REFRESH_TIMEOUT_S = 0.25

Record = dict[str, Any]
Reports = list[reports.Report]


def _launcher_for(settings: Settings) -> Launcher:
    if not settings.ray_address:
        return LocalLauncher()
    from gateway.fleet.launch.ray.launcher import RayLauncher

    return RayLauncher(settings)


class Fleet:
    def __init__(
        self,
        settings: Settings,
        observer: Observer,
        launcher: Launcher | None = None,
        create_worker: WorkerFactory | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._settings = settings
        self._observer = observer
        self._launcher = launcher or _launcher_for(settings)
        self._clock = clock or SystemClock()
        if create_worker is None:
            fallbacks = Fallbacks(settings.state_path)
            context = WorkerContext(settings, self._launcher, fallbacks, self._save_report)
            create_worker = partial(ProcessWorker, context)
        self._scheduler = Scheduler(settings, self._launcher, observer, create_worker, self._clock)
        # This is a dict because the order of arrival matters.
        self._requests: dict[RequestState, None] = {}
        self._recent: deque[Record] = deque(maxlen=RECENT_REQUESTS)
        self.history = History()
        self.accounting = Accounting(self._scheduler, self.history, self._clock)
        self._serials = itertools.count(1)
        self._draining = False
        self._drained = asyncio.Event()

    async def start(self) -> None:
        await self._launcher.start()
        if self._launcher.local and has_gpu_build():
            await self._scheduler.gpus.measure()

    async def drain(self) -> None:
        """Refuse new work, let the rest run for the grace time, then end it."""
        self._draining = True
        if self._requests:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), self._settings.shutdown_grace_s)
        self._abort_all()

    async def aclose(self) -> None:
        self._draining = self._scheduler.closed = True
        self._abort_all()
        workers = self._scheduler.workers
        for worker in workers:
            worker.stop()
        await asyncio.gather(*(worker.gone() for worker in workers))
        await self._launcher.aclose()

    @asynccontextmanager
    async def run(
        self,
        model: Model,
        request: pb.Request,
        keep_alive_s: float | None = None,
        caller: Caller = ANONYMOUS,
        used: Counter[str] | None = None,
        on_turn: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[Reply]:
        """Enters once a worker has accepted the request. Leaving cancels whatever is left of it.

        `used` is kept up to date with the tokens that count as its usage. `on_turn` is called when it has
        its slot, and may raise to refuse it.
        """
        async with self._admit(model, request, keep_alive_s, caller) as req_state:
            self.accounting.open(req_state, used)

            async def next_worker(last_error: YardError | None) -> Worker:
                worker = await self._next_worker(req_state, last_error)
                if last_error is None:
                    on_turn()
                return worker

            reply = Reply(req_state, next_worker, partial(self._end, req_state))
            await reply.open()
            yield reply

    async def load(
        self, model: Model, keep_alive_s: float | None = None, caller: Caller = ANONYMOUS
    ) -> Record:
        """Load the model, and return the receipt of the load."""
        async with self._admit(model, pb.Request(), keep_alive_s, caller) as req_state:
            await self._next_worker(req_state)
            return req_state.receipt()

    async def unload(self, name: str) -> bool:
        """Let running requests finish, and wait until the model's workers are gone. False if it had none."""
        queue = self._scheduler.queues.get(name)
        if queue is None or not (workers := queue.workers.copy()):
            return False
        if not any(worker.state == "ready" for worker in queue.serving):
            queue.fail_waiting(
                YardError(
                    "model_load_failed",
                    f"Model {name!r} was unloaded while loading",
                    "Ask for it again",
                    retryable=True,
                )
            )
        for worker in workers:
            worker.retire("unloaded")
        self._scheduler.advance()
        await asyncio.gather(*(worker.gone() for worker in workers))
        return True

    def kept_models(self) -> list[Model]:
        """The models of the workers that never expire, as each was when it was loaded."""
        return [each.model for each in self._scheduler.workers if each.never_expires and not each.retired]

    def retire(self, model: Model) -> None:
        """Stop the workers that were loaded from this very config, once their requests have ended."""
        for worker in self._scheduler.workers:
            if worker.model.fingerprint == model.fingerprint:
                worker.retire("changed")
        self._scheduler.advance()

    def cancel(self, request_id: str) -> bool:
        """Cancel every request with this id, and the further prompts of its list."""
        error = YardError(
            "request_cancelled", "An administrator cancelled the request", "Send it again if needed"
        )
        found = [
            each
            for each in self._requests
            if each.job and request_id in (each.id, each.id.partition(PART_MARK)[0])
        ]
        for req_state in found:
            self._abort(req_state, error)
        return bool(found)

    def revoke(self, scopes: Set[str]) -> None:
        """End the requests of keys that have been removed."""
        for req_state in reversed([each for each in self._requests if each.caller.scope in scopes]):
            self._abort(req_state, key_removed())

    async def refresh(self) -> None:
        """Bring `workers` and `requests` up to date. Without this they may be half a second old."""
        await asyncio.gather(*(worker.refresh(REFRESH_TIMEOUT_S) for worker in self._scheduler.workers))

    def workers(self, configs: Mapping[str, Model | YardError] | None = None) -> list[Record]:
        """A model's waiting requests are shown once, with its newest worker.

        `configs` has what a look-up of each model gives now, which may not be what its worker loaded.
        """
        return [
            views.describe(
                worker.snapshot(),
                len(queue.waiting) if worker is queue.workers[-1] else 0,
                (configs or {}).get(name, worker.model),
            )
            for name, queue in self._scheduler.queues.items()
            for worker in queue.workers
        ]

    def loaded_names(self) -> set[str]:
        return {worker.model.name for worker in self._scheduler.workers}

    def devices(self) -> list[Record]:
        ram = self._launcher.memory() if self._launcher.local else None
        workers = [worker.snapshot() for worker in self._scheduler.workers]
        return devices.describe(workers, ram, self._scheduler.gpus.current())

    def context_size(self, model: Model, planned: PlannedContexts | None = None) -> int | None:
        """The context of the model's worker; before a load, the one that a load would get now.

        A listing gives every call the same `planned`, so that configs that load alike are planned once.
        """
        target = replace(model, name=model.alias_of or model.name)
        return self._scheduler.context_size(target, {} if planned is None else planned)

    def requests(self) -> list[Record]:
        offset_s = time.time() - self._clock.now()
        return [
            each.describe() | {"key": each.caller.name, "started_at": each.created_at + offset_s}
            for each in self._requests
            if each.job
        ]

    def queue_depths(self) -> dict[str, int]:
        """The number of waiting requests of each model, including models with no worker yet."""
        return {name: len(queue.waiting) for name, queue in self._scheduler.queues.items()}

    def recent(self) -> list[Record]:
        """The last requests that ended, newest first."""
        return list(self._recent)

    def crashes(self) -> Reports:
        return list(self._reports)

    @cached_property
    def _reports(self) -> deque[Record]:
        return deque(reports.read_reports(self._settings.state_path), reports.MAX_REPORTS)

    async def _save_report(self, report: Record) -> None:
        # Out of descriptors, the earlier reports cannot be read, and the crash must still get its error.
        with suppress(OSError):
            (await asyncio.to_thread(lambda: self._reports)).appendleft(reports.as_stored(report))
        await asyncio.to_thread(reports.write_report, self._settings.state_path, report)

    @asynccontextmanager
    async def _admit(
        self, model: Model, request: pb.Request, keep_alive_s: float | None, caller: Caller
    ) -> AsyncIterator[RequestState]:
        if self._draining:
            raise _shutting_down()
        req_state = RequestState(model, request, keep_alive_s, self._clock, caller)
        # Clients choose ids, so they can repeat; the worker needs to tell requests apart.
        request.id = f"{req_state.id}#{next(self._serials)}"
        self._requests[req_state] = None
        try:
            yield req_state
        except YardError as error:
            self._end(req_state, error.code)
            raise
        finally:
            self._end(req_state, "cancelled")
            request.id = req_state.id

    async def _next_worker(self, req_state: RequestState, last_error: YardError | None = None) -> Worker:
        """Wait for a worker. `last_error` is the failure of the request's previous worker."""
        if last_error is None:
            self._scheduler.submit(req_state)
        elif req_state.may_retry:
            self._scheduler.requeue(req_state)
        else:
            raise req_state.error or last_error from None
        if not req_state.settled.is_set():
            self.accounting.note_queue()
        timeout_s = self._settings.queue_timeout_s
        while not req_state.settled.is_set():
            try:
                await asyncio.wait_for(req_state.settled.wait(), timeout_s)
            except TimeoutError:
                # A load has its own deadline, which allows for a slow disk.
                if not req_state.waits_for_load and not req_state.settled.is_set():
                    raise YardError(
                        "queue_timeout",
                        f"The request waited {timeout_s:g} s for its turn on {req_state.model.name!r}",
                        self._scheduler.remedy_for_waiting(req_state, "QUEUE_TIMEOUT"),
                    ) from None
        if req_state.error:
            raise req_state.error
        return self._scheduler.worker_of(req_state)

    def _abort(self, req_state: RequestState, error: YardError) -> None:
        """Its slot is free at once, even if its handler is busy with a client that does not read."""
        req_state.abort(error)
        self._end(req_state, error.code)

    def _abort_all(self) -> None:
        # Aborting the newest first ensures that no waiting request takes a slot that an older one frees.
        for req_state in reversed(list(self._requests)):
            self._abort(req_state, _shutting_down())

    def _end(self, req_state: RequestState, outcome: str) -> None:
        """Record the outcome and free the request's slot. Calls after the first do nothing."""
        if req_state not in self._requests:
            return
        if outcome != "ok":
            req_state.cancel_call()
        self.accounting.close(req_state)
        del self._requests[req_state]
        if req_state.job:
            record = req_state.record(outcome)
            self._recent.appendleft(record)
            self.history.add_request(record)
            self._observer.request_ended(record)
        self._scheduler.release(req_state, succeeded=outcome == "ok" and req_state.job != "tokenize")
        if self._draining and not self._requests:
            self._drained.set()


def _shutting_down() -> YardError:
    return YardError(
        "shutting_down",
        "The server is shutting down",
        "Send the request again once it is back",
        retry_after_s=1,
    )
