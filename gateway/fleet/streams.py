"""The gRPC streams that carry requests to one worker.

Opening a stream costs both processes more CPU than a short request's messages do, so a stream is used
again. It carries one request at a time, which leaves cancellation and flow control to gRPC.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeAlias

import grpc

from backends.markers import LAST_EVENTS
from backends.protocol import worker_pb2 as pb

MAX_IDLE_STREAMS = 64

Stream: TypeAlias = "grpc.aio.StreamStreamCall[pb.Request, pb.Events]"


class WorkerCall(Protocol):
    """One request that was sent to a worker."""

    # While it is false, the backend has not seen the request, so a retry is safe.
    received: bool

    async def read(self) -> pb.Event | None:
        """The next event, or None if the call was cancelled or its connection broke."""

    def cancel(self) -> None:
        """Safe to call at any time, and more than once."""


class StreamPool:
    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream = open_stream
        self._idle: list[Stream] = []
        self._closed = False

    def send(self, request: pb.Request) -> WorkerCall:
        """The request leaves when the call is first read."""
        while self._idle:
            # A connection that broke while it was idle is no sign of a crash, and gRPC makes a new one.
            if not (stream := self._idle.pop()).done():
                return _StreamCall(request, stream, self._release, is_new=False)
        return _StreamCall(request, self._open_stream(), self._release, is_new=True)

    def close(self) -> None:
        """End the idle streams, for which a stopping worker would wait."""
        self._closed = True
        while self._idle:
            self._idle.pop().cancel()

    def _release(self, stream: Stream) -> None:
        if self._closed or len(self._idle) >= MAX_IDLE_STREAMS:
            stream.cancel()
        else:
            self._idle.append(stream)


class _StreamCall:
    def __init__(
        self, request: pb.Request, stream: Stream, release: Callable[[Stream], None], *, is_new: bool
    ) -> None:
        self.received = False
        self._request, self._release, self._is_new = request, release, is_new
        # None once the stream is cancelled, or free for another request.
        self._stream: Stream | None = stream
        self._writing: asyncio.Task[None] | None = None
        self._events: deque[pb.Event] = deque()

    async def read(self) -> pb.Event | None:
        try:
            while self._stream and not self._events:
                await self._read_message(self._stream)
        except grpc.RpcError:
            self.cancel()
        except asyncio.CancelledError:
            self.cancel()
            # gRPC also raises this when the fleet has cancelled the call.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
        return self._events.popleft() if self._events else None

    def cancel(self) -> None:
        self._events.clear()
        stream, self._stream = self._stream, None
        if stream:
            stream.cancel()
        if self._writing:
            self._writing.cancel()

    async def _read_message(self, stream: Stream) -> None:
        if self._writing is None:
            # gRPC drops the unread messages of a broken stream. So that a crash cannot take the worker's
            # acknowledgement with it, the read below must be waiting before the request is written.
            if self._is_new:
                await stream.initial_metadata()
            self._writing = asyncio.create_task(_write(stream, self._request))
        message = await stream.read()
        if self._stream is None or not isinstance(message, pb.Events):
            self.cancel()
            return
        self.received = True
        self._events.extend(message.events)
        if self._events and self._events[-1].WhichOneof("kind") in LAST_EVENTS:
            self._stream = None
            if self._writing.done():
                self._release(stream)
            else:
                stream.cancel()


async def _write(stream: Stream, request: pb.Request) -> None:
    # The reader learns of a broken stream too.
    with suppress(grpc.RpcError, asyncio.InvalidStateError):
        await stream.write(request)
