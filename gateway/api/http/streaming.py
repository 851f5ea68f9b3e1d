"""Streamed responses: their HTTP status waits for the request's acceptance, and pings fill their silences."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import Chunk
from gateway.errors import YardError, as_yard_error

# No silence may exceed 10 s. The rest is a margin for a busy machine.
PING_INTERVAL_S = 8.0


def sse_comment() -> bytes:
    """A ping for proxies and socket timeouts. A client that counts only parsed events does not see it."""
    return b": ping\n\n"


async def stream_response(
    context: RequestContext,
    chunks: AsyncGenerator[Chunk, None],
    media_type: str,
    on_error: Callable[[YardError], Chunk] | None,
    headers: Callable[[], Mapping[str, str]] = dict,
    *,
    ping: Callable[[], Chunk] | None = sse_comment,
) -> Response:
    """Send the headers with the first chunk, so that a refusal keeps its HTTP status.

    `chunks` yields as soon as the request is accepted, with `b""` if it has nothing to say yet. `headers` is
    called then. `on_error` turns a later failure into the last chunk.

    `ping` gives something harmless to send into a silence. It is called only while `chunks` is waiting and
    all that it yielded has been sent. Under OPEN_STREAM_AFTER, that can be before the first chunk.

    A format that can hold neither passes None for both, and a failure then closes the connection.
    """
    return _StreamingResponse(context, chunks, media_type, on_error, headers, ping)


class _StreamingResponse(Response):
    def __init__(
        self,
        context: RequestContext,
        chunks: AsyncGenerator[Chunk, None],
        media_type: str,
        on_error: Callable[[YardError], Chunk] | None,
        headers: Callable[[], Mapping[str, str]],
        ping: Callable[[], Chunk] | None,
    ) -> None:
        self.status_code, self.media_type = 200, media_type
        self._context, self._chunks, self._on_error = context, chunks, on_error
        self._extra_headers, self._ping = headers, ping
        self._opened = asyncio.Event()
        # Keeps pings and chunks in order while a slow reader holds one of them up.
        self._writing = asyncio.Lock()
        self._ping_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the pings in a task of their own, a chunk needs no timer and no hand-over between tasks.
        pinging = asyncio.create_task(self._keep_pinging(send))
        try:
            await self._write(send, await self._write_chunks(send), more=False)
        finally:
            pinging.cancel()

    async def _write_chunks(self, send: Send) -> Chunk:
        """Return what is left to send, which is the error if there was one."""
        try:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    await self._write(send, chunk)
        except Exception as failure:
            error = as_yard_error(failure)
            if not self._opened.is_set() or self._on_error is None or error.code == "client_timeout":
                raise error from None
            self._context.logged["error"] = error.code
            return self._on_error(error)
        return b""

    async def _keep_pinging(self, send: Send) -> None:
        if self._ping is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._context.services.settings.open_stream_after_s or None):
                await self._opened.wait()
        # A client that reads no ping will not read the next chunk either, and that ends the request.
        with suppress(YardError):
            while True:
                if (left_s := self._ping_at - time.monotonic()) > 0:
                    await asyncio.sleep(left_s)
                    continue
                if not self._writing.locked():
                    await self._write(send, self._ping())
                self._ping_at = time.monotonic() + PING_INTERVAL_S

    async def _write(self, send: Send, body: Chunk, more: bool = True) -> None:
        async with self._writing:
            if not self._opened.is_set():
                self._opened.set()
                # The second header stops nginx from holding the stream back.
                ours = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                self.init_headers({**ours, **self._extra_headers()})
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            elif more and not body:
                # The client would see nothing, so the silence goes on.
                return
            if isinstance(body, bytes):
                await send({"type": "http.response.body", "body": body, "more_body": more})
            else:
                await body.send(send, more)
            self._ping_at = time.monotonic() + PING_INTERVAL_S
