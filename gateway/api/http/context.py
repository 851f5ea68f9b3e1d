"""One HTTP request, as a handler sees it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.protocol import worker_pb2 as pb
from gateway.api.http.body import Body, BodyT, parse_json, validate
from gateway.catalog import Model
from gateway.errors import YardError, as_yard_error
from gateway.fleet import Reply
from gateway.services import Services

__all__ = ["Body", "RequestContext"]

# Validating a larger body on the event loop would be felt by other streams.
LARGE_BODY_BYTES = 256 * 1024


@dataclass
class RequestContext:
    services: Services
    # Its body has been read already, within the limits, into `body` or, if it is multipart, `form`.
    request: Request
    id: str
    body: bytes = b""
    form: FormData = field(default_factory=FormData)
    # Stands for the caller's API key, so that callers share no cache or stored state.
    scope: str = ""
    # What the request's log line says beyond method, path and status.
    logged: dict[str, Any] = field(default_factory=dict)

    async def parse(self, model: type[BodyT]) -> BodyT:
        if len(self.body) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(lambda: validate(model, parse_json(self.body)))
        return validate(model, parse_json(self.body))

    async def model(self, name: str | None, ability: str | None = None) -> Model:
        """Find a model that can do the job; with no name, the first that can."""
        if not name and ability:
            models = await self.services.models()
            name = next((model.name for model in models if ability in model.abilities), None)
        model = await self.services.model(name or None)
        self.logged["model"] = model.name
        if ability and ability not in model.abilities:
            raise YardError(
                "unsupported_operation",
                f"{model.name!r} does not support {ability}; it can do: {', '.join(sorted(model.abilities))}",
                f"Name a model that supports {ability}",
                param="model",
            )
        return model

    @asynccontextmanager
    async def run(
        self, model: Model, request: pb.Request, keep_alive_s: float | None = None
    ) -> AsyncIterator[Reply]:
        """Enter once the worker has accepted the job. Leaving early cancels it."""
        request.id, request.cache_scope = request.id or self.id, self.scope
        async with self.services.fleet.run(model, request, keep_alive_s=keep_alive_s) as reply:
            yield reply
        for count in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            if tokens := getattr(reply.finished, count):
                self.logged[count] = self.logged.get(count, 0) + tokens

    async def stream(
        self,
        chunks: AsyncGenerator[bytes, None],
        media_type: str,
        on_error: Callable[[YardError], bytes] | None,
        headers: Callable[[], Mapping[str, str]] = dict,
    ) -> Response:
        """Take the first chunk before any header goes out, so that a refusal keeps its HTTP status.

        A later failure is worded by `on_error`. A format that cannot hold an error passes None, and
        the connection is cut instead. `headers` is called once the first chunk is there.
        """
        first = await anext(chunks, b"")
        return _Stream(self, first, chunks, media_type, on_error, headers())


class _Stream(Response):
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
