"""The events of one request, as a dialect reads them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

import grpc

from backends.markers import RECEIVED
from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet.request_state import RequestState
from gateway.fleet.worker import Worker, to_error


class Undelivered(Exception):
    """The worker died before it saw the request, or of a cause that the next worker avoids."""

    def __init__(self, error: YardError) -> None:
        self.error = error


class Reply:
    """Iterate for the result events. Any failure is raised as a YardError."""

    def __init__(
        self,
        req_state: RequestState,
        next_worker: Callable[[YardError | None], Awaitable[Worker]],
        on_end: Callable[[str], None],
    ) -> None:
        """`next_worker` takes the error of the worker before, if any, and raises it to give up."""
        self._req_state = req_state
        self._next_worker = next_worker
        self._on_end = on_end
        self._early: pb.Event | None = None
        self._ended = False

    @property
    def accepted(self) -> pb.Accepted:
        return self._req_state.accepted or pb.Accepted()

    @property
    def finished(self) -> pb.Finished:
        """Empty until the iteration has ended."""
        return self._req_state.finished

    def receipt(self, ignored: Iterable[str] = ()) -> dict[str, Any]:
        return self._req_state.receipt(ignored)

    async def open(self, missed: YardError | None = None) -> None:
        """Wait until a worker has accepted the request."""
        while True:
            try:
                return await self._send(await self._next_worker(missed))
            except Undelivered as undelivered:
                missed = undelivered.error

    async def _send(self, worker: Worker) -> None:
        if worker.state != "ready":
            raise Undelivered(await worker.explain_broken_call())
        self._worker = worker
        self._call = self._req_state.call = worker.send(self._req_state.request)
        try:
            event = await self._read()
        except YardError as error:
            if error.code == "worker_crashed" and not await self._was_received():
                raise Undelivered(error) from None
            raise
        if event.HasField("error"):
            raise to_error(event.error)
        self._req_state.accepted = event.accepted
        if not event.HasField("accepted"):
            self._early = event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.Event:
        if self._ended:
            raise StopAsyncIteration
        req_state = self._req_state
        try:
            event = await self._next_event()
            if (kind := event.WhichOneof("kind")) == "error":
                raise to_error(event.error)
        except YardError as error:
            # A dialect may word the error in its stream and go on, so the fleet would never see it.
            self._end(error.code)
            raise
        if kind == "finished":
            req_state.finished = event.finished
            self._end("ok")
            raise StopAsyncIteration
        if not req_state.results:
            req_state.first_result_at = time.monotonic()
        req_state.results += 1
        return event

    async def _next_event(self) -> pb.Event:
        while self._early is None:
            try:
                return await self._read()
            except Undelivered as undelivered:
                await self.open(undelivered.error)
        event, self._early = self._early, None
        return event

    def _end(self, outcome: str) -> None:
        self._ended = True
        self._on_end(outcome)

    async def _read(self) -> pb.Event:
        try:
            event = await self._call.read()
        except asyncio.CancelledError:
            # gRPC raises this for a call that the fleet cancelled, too.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
        except grpc.RpcError:
            pass
        else:
            if isinstance(event, pb.Event):
                return event
        error = self._req_state.error or await self._worker.explain_broken_call()
        # Results that the client may have seen cannot be taken back.
        raise Undelivered(error) if self._worker.falls_back and not self._req_state.results else error

    async def _was_received(self) -> bool:
        return any(key == RECEIVED for key, _ in await self._call.initial_metadata())
