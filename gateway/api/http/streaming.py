"""Streamed responses, whose HTTP status is sent only once the first chunk exists."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.http.context import RequestContext
from gateway.errors import YardError, as_yard_error


async def stream_response(
    context: RequestContext,
    chunks: AsyncGenerator[bytes, None],
    media_type: str,
    on_error: Callable[[YardError], bytes] | None,
    headers: Callable[[], Mapping[str, str]] = dict,
) -> Response:
    """Wait for the first chunk before sending any header, so that a refusal keeps its HTTP status.

    `on_error` turns a later failure into the last chunk. A format that cannot hold an error passes None,
    and the connection is closed instead. `headers` is called once the first chunk has arrived.
    """
    first = await anext(chunks, b"")
    return _StreamingResponse(context, first, chunks, media_type, on_error, headers())


class _StreamingResponse(Response):
    def __init__(
        self,
        context: RequestContext,
        first: bytes,
        rest: AsyncGenerator[bytes, None],
        media_type: str,
        on_error: Callable[[YardError], bytes] | None,
        headers: Mapping[str, str],
    ) -> None:
        self._context, self._first, self._rest, self._on_error = context, first, rest, on_error
        self.status_code, self.media_type = 200, media_type
        # The second header stops nginx from holding the stream back.
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        async with aclosing(self._rest) as rest:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            try:
                async for chunk in rest:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as failure:
                error = as_yard_error(failure)
                if self._on_error is None or error.code == "client_timeout":
                    raise error from None
                self._context.logged["error"] = error.code
                last = self._on_error(error)
        await send({"type": "http.response.body", "body": last})
