"""Bounds the bytes of the request bodies that the gateway holds for requests without a worker."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Final

from starlette.datastructures import Headers

from gateway.api.http.form import is_form
from gateway.errors import YardError
from gateway.units import format_bytes

# MAX_QUEUE bounds smaller bodies well enough, and their requests are spared the bookkeeping.
COUNTED_ABOVE_BYTES: Final = 32 * 1024


@dataclass(eq=False)
class WaitingBody:
    owner: "WaitingBodies"
    scope: str
    # Ends the request, wherever it waits.
    deadline: asyncio.Timeout
    size_bytes: int = 0

    def grow(self, size_bytes: int) -> None:
        """Count more bytes of it. If they are too many, this request or another key's is refused."""
        self.size_bytes += size_bytes
        self.owner.enforce_limit()

    def release(self) -> None:
        self.owner.bodies.pop(self, None)


class WaitingBodies:
    def __init__(self, limit_bytes: int) -> None:
        # This is a dict because the order of arrival matters.
        self.bodies: dict[WaitingBody, None] = {}
        self._limit_bytes = limit_bytes

    def hold(self, scope: str, headers: Headers) -> AbstractAsyncContextManager[WaitingBody | None]:
        """The block ends with `queue_full` if its body is refused before it is released."""
        is_large = (
            "transfer-encoding" in headers or int(headers.get("content-length", 0)) > COUNTED_ABOVE_BYTES
        )
        # A form goes to disk as it arrives.
        return self._hold(scope) if is_large and not is_form(headers) else nullcontext()

    @asynccontextmanager
    async def _hold(self, scope: str) -> AsyncIterator[WaitingBody]:
        try:
            async with asyncio.timeout(None) as deadline:
                body = WaitingBody(self, scope, deadline)
                self.bodies[body] = None
                try:
                    yield body
                finally:
                    body.release()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise YardError(
                "queue_full",
                f"The queue is full: the waiting requests hold {format_bytes(self._limit_bytes)} already",
                "Try again shortly, or raise MAX_QUEUE_BYTES",
                retry_after_s=1,
            ) from None

    def enforce_limit(self) -> None:
        """Refuse the newest requests of the key that holds the most. A lone body has only UPLOAD_LIMIT."""
        while len(self.bodies) > 1 and sum(body.size_bytes for body in self.bodies) > self._limit_bytes:
            held = Counter[str]()
            for body in self.bodies:
                held[body.scope] += body.size_bytes
            refused = max(reversed(self.bodies), key=lambda body: held[body.scope])
            refused.release()
            refused.deadline.reschedule(0)
