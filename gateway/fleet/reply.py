"""The events of one request, as a dialect reads them."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet.request_state import RequestState
from gateway.fleet.worker import Worker


class Retry(Exception):
    """The request may go to another worker: its own died before it saw it, or of an avoidable cause."""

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
        """`next_worker` takes the previous worker's error, if any, and raises it to end the retries."""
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

    def tokens(self) -> dict[str, int]:
        """The prompt, cached and completion tokens so far."""
        return self._req_state.tokens()

    def receipt(self, ignored: Iterable[str] = ()) -> dict[str, Any]:
        return self._req_state.receipt(ignored)

    async def open(self, last_error: YardError | None = None) -> None:
        """Wait until a worker has accepted the request."""
        while True:
            try:
                return await self._send(await self._next_worker(last_error))
            except Retry as retry:
                last_error = retry.error

    async def _send(self, worker: Worker) -> None:
        if worker.state != "ready":
            raise Retry(await worker.explain_broken_call())
        self._worker = worker
        self._call = worker.send(self._req_state.request)
        self._req_state.on_sent(self._call)
        try:
            event = await self._read()
        except YardError as error:
            if error.code == "worker_crashed" and not self._call.received:
                raise Retry(error) from None
            raise
        if event.WhichOneof("kind") in ("accepted", "error"):
            self._req_state.on_event(event)
        else:
            # A backend that begins with a result has accepted the request too.
            self._req_state.on_event(pb.Event(accepted=pb.Accepted()))
            self._early = event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.Event:
        if self._ended:
            raise StopAsyncIteration
        try:
            event = await self._next_event()
            self._req_state.on_event(event)
        except YardError as error:
            # A dialect may write the error into its stream and carry on, so the fleet would never see it.
            self._end(error.code)
            raise
        if event.HasField("finished"):
            self._end("ok")
            raise StopAsyncIteration
        return event

    async def _next_event(self) -> pb.Event:
        while self._early is None:
            try:
                return await self._read()
            except Retry as retry:
                await self.open(retry.error)
        event, self._early = self._early, None
        return event

    def _end(self, outcome: str) -> None:
        self._ended = True
        self._on_end(outcome)

    async def _read(self) -> pb.Event:
        if (event := await self._call.read()) is not None:
            return event
        error = self._req_state.error or await self._worker.explain_broken_call()
        # A stall is noticed late, when newer requests have come, so it tells nothing of who is a bystander.
        if error.code == "worker_crashed" and self._worker.is_bystander(self._req_state):
            error = error.with_retryable(True)
        # Results that the client may have seen cannot be taken back.
        raise Retry(error) if self._worker.falls_back and not self._req_state.has_results else error
