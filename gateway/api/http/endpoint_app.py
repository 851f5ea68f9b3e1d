"""What every request passes through: guards, limits, cancellation, error shape and the log line."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from gateway.api.http.context import RequestContext
from gateway.api.http.form import is_form, read_form
from gateway.api.http.guards import Guards
from gateway.api.http.routing import Endpoint
from gateway.api.http.waiting_bodies import WaitingBodies
from gateway.errors import YardError, as_yard_error
from gateway.keys.store import without_secrets
from gateway.services import Services

# The ASGI state holds the request's `ClientConnection` under this key.
CONNECTION = "llamayard.connection"
# nginx's status for a client that left before any reply.
CLIENT_LEFT = 499

_REQUEST_ID = re.compile(r"[\w.:=+@-]{1,128}", re.ASCII)

log = logging.getLogger("gateway.requests")


class ClientConnection(Protocol):
    """What a request needs of its connection beyond ASGI. The two flags save a timer on most messages."""

    @property
    def can_receive(self) -> bool:
        """Whether ASGI's `receive` would return without waiting."""

    @property
    def can_send(self) -> bool:
        """Whether ASGI's `send` would return without waiting."""

    def abort(self) -> None:
        """Close it without flushing it."""


class EndpointApp:
    """The ASGI application of one endpoint."""

    def __init__(self, endpoint: Endpoint, services: Services, guards: Guards, bodies: WaitingBodies) -> None:
        self.endpoint, self.services, self.guards, self.bodies = endpoint, services, guards, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _RequestCycle(self, scope, receive, send).run()


async def _receive_nothing() -> Message:
    """Never returns, because only `_RequestCycle` may read the body and watch for a disconnect."""
    return await asyncio.Future[Message]()


class _RequestCycle:
    """The handling of one request, from the guards to the log line."""

    def __init__(self, app: EndpointApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._settings = app.services.settings
        self._connection: ClientConnection | None = scope.get("state", {}).get(CONNECTION)
        self._status: int | None = None
        self._complete = False
        request = Request(scope, _receive_nothing)
        offered_id = request.headers.get("x-request-id", "")
        request_id = offered_id if _REQUEST_ID.fullmatch(offered_id) else f"req-{secrets.token_hex(8)}"
        self._context = RequestContext(app.services, request, request_id)

    async def run(self) -> None:
        started = time.monotonic()
        try:
            context = self._context
            context.caller = await self._app.guards.admit(context.request, self._app.endpoint.access)
            if context.caller.scope:
                context.logged["key"] = context.caller.name
            async with self._app.bodies.hold(context.scope, context.request.headers) as context.waiting_body:
                await self._read_body()
                context.services.keys.confirm(context.caller)
                await self._answer_unless_client_leaves()
        except Exception as failure:
            error = as_yard_error(failure)
            # Its frames refer to it and to the body, which would stay until the next garbage collection.
            failure.__traceback__ = None
            await self._send_error(error)
        finally:
            self._log(time.monotonic() - started)
            await self._context.form.close()

    async def _read_body(self) -> None:
        if is_form(headers := self._context.request.headers):
            self._context.form = await read_form(headers, self._body_chunks())
        else:
            self._context.body = b"".join([chunk async for chunk in self._body_chunks()])

    async def _body_chunks(self) -> AsyncGenerator[bytes, None]:
        headers = self._context.request.headers
        setting, limit = "UPLOAD_LIMIT", self._settings.upload_limit_bytes
        # Only a form goes to disk as it arrives.
        if self._app.endpoint.takes_audio and is_form(headers):
            setting, limit = "AUDIO_UPLOAD_LIMIT", self._settings.audio_upload_limit_bytes
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise YardError("unsupported_encoding", "The request body is compressed", "Send it uncompressed")
        announced = int(headers.get("content-length", 0))
        received = 0
        while announced <= limit:
            message = await self._receive_in_time()
            if message["type"] == "http.disconnect":
                raise YardError("request_cancelled", "The client left while sending its body", "")
            received += len(chunk := message.get("body", b""))
            if received > limit:
                break
            if self._context.waiting_body:
                self._context.waiting_body.grow(len(chunk))
            yield chunk
            if not message.get("more_body"):
                return
        cause = f"The request body is over the limit of {limit:,} bytes"
        raise YardError("request_too_large", cause, f"Send less, or raise {setting}")

    async def _answer_unless_client_leaves(self) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(self._expire_on_disconnect(deadline))
                try:
                    await self._send_response(await self._app.endpoint.handler(self._context))
                finally:
                    watching.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise

    async def _expire_on_disconnect(self, deadline: asyncio.Timeout) -> None:
        # After the body, the only message left is the disconnect.
        await self._receive()
        if not self._complete:
            self._context.logged["error"] = "client_left"
            deadline.reschedule(0)

    async def _receive_in_time(self) -> Message:
        if self._connection and self._connection.can_receive:
            return await self._receive()
        try:
            async with asyncio.timeout(self._settings.client_timeout_s):
                return await self._receive()
        except TimeoutError:
            raise self._client_timeout("sent no more of its body") from None

    async def _send_response(self, response: Response) -> None:
        await response(self._scope, _receive_nothing, self._send_in_time)

    async def _send_in_time(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            # OpenAI's clients read the first name, and Anthropic's the second.
            ids = [(name, self._context.id.encode()) for name in (b"x-request-id", b"request-id")]
            message["headers"] = [*message["headers"], *ids, (b"x-content-type-options", b"nosniff")]
        if self._connection and self._connection.can_send:
            await self._send(message)
        else:
            try:
                async with asyncio.timeout(self._settings.client_timeout_s):
                    await self._send(message)
            except TimeoutError:
                raise self._client_timeout("read no more of its reply") from None
        self._complete = message["type"] == "http.response.body" and not message.get("more_body")

    def _client_timeout(self, what: str) -> YardError:
        cause = f"The client {what} for {self._settings.client_timeout_s:g} s"
        return YardError("client_timeout", cause, "Check its connection, or raise CLIENT_TIMEOUT")

    async def _send_error(self, error: YardError) -> None:
        self._context.logged["error"] = error.code
        if self._status is not None:
            # The status has been sent, so only an aborted connection can show that the reply is incomplete.
            assert self._connection
            self._connection.abort()
            await self._receive()
            return
        response = JSONResponse(self._app.endpoint.errors(error), error.status)
        if retry_after_s := error.retry_after_s or (1 if error.status == 429 else None):
            response.headers["retry-after"] = str(retry_after_s)
        if not error.retryable:
            # Without it, OpenAI's and Anthropic's clients send a request twice more after any 5xx.
            response.headers["x-should-retry"] = "false"
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        if error.status == 408:
            response.headers["connection"] = "close"
        await self._send_response(response)

    def _log(self, elapsed_s: float) -> None:
        status = self._status or CLIENT_LEFT
        fields = {
            "method": self._scope["method"],
            "path": without_secrets(self._scope["path"])[:200],
            "status": status,
            "ms": round(elapsed_s * 1000),
            "request_id": self._context.id,
            **self._context.logged,
        }
        routine = self._app.endpoint.polled and "error" not in fields
        log.log(logging.DEBUG if routine else logging.INFO, "request", extra={"fields": fields})
