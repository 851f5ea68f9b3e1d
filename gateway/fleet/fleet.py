"""The fleet as the rest of the gateway uses it."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import crashes, views
from gateway.fleet.launcher import Launcher
from gateway.fleet.local import LocalLauncher
from gateway.fleet.observer import Observer
from gateway.fleet.reply import Reply
from gateway.fleet.scheduler import Scheduler
from gateway.fleet.ticket import Ticket
from gateway.fleet.worker import Worker
from gateway.settings import Settings

RECENT_REQUESTS = 100
# A request that dead workers keep missing must still end.
MAX_DELIVERIES = 3
# Each running replica, and each node with a build of its own, may meet the same faulty path once.
MAX_FALLBACK_DELIVERIES = 8
# A status page must not wait for a frozen worker.
REFRESH_TIMEOUT_S = 0.25

Record = dict[str, Any]
Reports = list[crashes.Report]


def _launcher_for(settings: Settings) -> Launcher:
    if not settings.ray_address:
        return LocalLauncher()
    from gateway.fleet.cluster.launcher import RayLauncher

    return RayLauncher(settings)


class Fleet:
    def __init__(self, settings: Settings, observer: Observer, launcher: Launcher | None = None) -> None:
        self._settings = settings
        self._observer = observer
        self._launcher = launcher or _launcher_for(settings)
        self._scheduler = Scheduler(settings, self._launcher, observer, self._keep_report)
        # A dict for its order.
        self._tickets: dict[Ticket, None] = {}
        self._recent: deque[Record] = deque(maxlen=RECENT_REQUESTS)
        self._serials = itertools.count(1)
        self._draining = False
        self._drained = asyncio.Event()

    async def start(self) -> None:
        await self._launcher.start()

    async def drain(self) -> None:
        """Refuse new work, let the rest run for the grace time, then end it."""
        self._draining = True
        if self._tickets:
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
        self, model: Model, request: pb.Request, keep_alive_s: float | None = None
    ) -> AsyncIterator[Reply]:
        """Enters once a worker has accepted the request. Leaving cancels whatever is left of it."""
        async with self._admit(model, request, keep_alive_s) as ticket:
            reply = Reply(ticket, partial(self._next_worker, ticket), partial(self._end, ticket))
            await reply.open()
            yield reply

    async def load(self, model: Model, keep_alive_s: float | None = None) -> Record:
        """Gives the receipt of the load."""
        async with self._admit(model, pb.Request(), keep_alive_s) as ticket:
            await self._wait_for_worker(ticket, again=False)
            return ticket.receipt()

    async def unload(self, name: str) -> bool:
        """Returns once its workers are gone; running requests finish first. False if none ran."""
        line = self._scheduler.lines.get(name)
        if line is None or not (workers := line.workers.copy()):
            return False
        if not any(worker.state == "ready" for worker in line.serving):
            line.fail_waiting(
                YardError(
                    "model_load_failed", f"Model {name!r} was unloaded while loading", "Ask for it again"
                )
            )
        for worker in workers:
            worker.retired = worker.retired or "unloaded"
        self._scheduler.advance()
        await asyncio.gather(*(worker.gone() for worker in workers))
        return True

    def cancel(self, request_id: str) -> bool:
        """Cancel every request with this id."""
        error = YardError(
            "request_cancelled", "An administrator cancelled the request", "Send it again if needed"
        )
        found = [ticket for ticket in self._tickets if ticket.job and ticket.id == request_id]
        for ticket in found:
            self._abort(ticket, error)
        return bool(found)

    async def refresh(self) -> None:
        """Bring `workers` and `requests` up to this moment; else they may be half a second old."""
        busy = [
            worker
            for worker in self._scheduler.workers
            if worker.state == "ready" and worker.has_work.is_set()
        ]
        await asyncio.gather(*(worker.refresh(REFRESH_TIMEOUT_S) for worker in busy))

    def workers(self) -> list[Record]:
        """A model's waiting requests are shown once, with its newest worker."""
        return [
            views.describe(worker, len(line.waiting) if worker is line.workers[-1] else 0)
            for line in self._scheduler.lines.values()
            for worker in line.workers
        ]

    def requests(self) -> list[Record]:
        return [ticket.describe() for ticket in self._tickets if ticket.job]

    def queue_depths(self) -> dict[str, int]:
        """Waiting requests by model, also where it has no worker yet."""
        return {name: len(line.waiting) for name, line in self._scheduler.lines.items()}

    def recent(self) -> list[Record]:
        """The last requests that ended, newest first."""
        return list(self._recent)

    def crashes(self) -> Reports:
        return list(self._reports)

    @cached_property
    def _reports(self) -> deque[Record]:
        return deque(crashes.read_reports(self._settings.state_path), crashes.MAX_REPORTS)

    async def _keep_report(self, report: Record) -> None:
        self._reports.appendleft(report)
        await asyncio.to_thread(crashes.write_report, self._settings.state_path, report)

    @asynccontextmanager
    async def _admit(
        self, model: Model, request: pb.Request, keep_alive_s: float | None
    ) -> AsyncIterator[Ticket]:
        if self._draining:
            raise _shutting_down()
        ticket = Ticket(model, request, keep_alive_s)
        # Clients choose ids, so they can repeat; the worker needs to tell requests apart.
        request.id = f"{ticket.id}#{next(self._serials)}"
        self._tickets[ticket] = None
        try:
            yield ticket
        except YardError as error:
            self._end(ticket, error.code)
            raise
        finally:
            self._end(ticket, "cancelled")
            request.id = ticket.id

    async def _next_worker(self, ticket: Ticket, missed: YardError | None) -> Worker:
        if missed and (worker := ticket.worker):
            limit = MAX_FALLBACK_DELIVERIES if worker.falls_back else MAX_DELIVERIES
            if ticket.error or ticket.deliveries >= limit:
                raise ticket.error or missed from None
            worker.tickets.discard(ticket)
            ticket.worker = ticket.call = None
            ticket.settled.clear()
        return await self._wait_for_worker(ticket, again=missed is not None)

    async def _wait_for_worker(self, ticket: Ticket, again: bool) -> Worker:
        self._scheduler.submit(ticket, again)
        timeout_s = self._settings.queue_timeout_s
        while not ticket.settled.is_set():
            try:
                await asyncio.wait_for(ticket.settled.wait(), timeout_s)
            except TimeoutError:
                # A load has a deadline of its own, which lets a slow disk pass.
                if not ticket.waits_for_load and not ticket.settled.is_set():
                    raise YardError(
                        "queue_timeout",
                        f"The request waited {timeout_s:g} s for its turn on {ticket.model.name!r}",
                        "Try again later, or raise QUEUE_TIMEOUT or the model's `parallel` key",
                    ) from None
        if ticket.error:
            raise ticket.error
        assert ticket.worker
        return ticket.worker

    def _abort(self, ticket: Ticket, error: YardError) -> None:
        """Its slot is free at once, even if its handler is busy with a client that does not read."""
        ticket.abort(error)
        self._end(ticket, error.code)

    def _abort_all(self) -> None:
        # The newest first, so that no waiting request takes a slot that an older one frees.
        for ticket in reversed(list(self._tickets)):
            self._abort(ticket, _shutting_down())

    def _end(self, ticket: Ticket, outcome: str) -> None:
        """The first call counts."""
        if ticket not in self._tickets:
            return
        del self._tickets[ticket]
        if ticket.call and outcome != "ok":
            ticket.call.cancel()
        if ticket.job:
            record = ticket.record(outcome)
            self._recent.appendleft(record)
            self._observer.request_ended(record)
        self._scheduler.release(ticket, succeeded=outcome == "ok" and ticket.job != "tokenize")
        if self._draining and not self._tickets:
            self._drained.set()


def _shutting_down() -> YardError:
    return YardError(
        "shutting_down",
        "The server is shutting down",
        "Send the request again once it is back",
        retry_after_s=1,
    )
