"""One HTTP request, as a handler sees it."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.datastructures import FormData
from starlette.requests import Request

from gateway.api.http.body import Body, BodyT, parse_json, validate
from gateway.api.http.waiting_bodies import WaitingBody
from gateway.event_loop import postpone_full_collections
from gateway.keys.caller import ANONYMOUS, Caller
from gateway.services import Services

# Validating a larger body on the event loop would delay other streams.
LARGE_BODY_BYTES = 256 * 1024
# Writing part of a larger body as JSON again in one call could hold the GIL for 100 ms.
HUGE_BODY_BYTES = 1024**2
has_huge_body = ContextVar("has_huge_body", default=False)

T = TypeVar("T")


@dataclass
class RequestContext:
    services: Services
    # Its body has been read already, within the limits, into `body` or, if it is multipart, `form`.
    request: Request
    id: str
    body: bytes = b""
    form: FormData = field(default_factory=FormData)
    caller: Caller = ANONYMOUS
    # Set while a large body counts against MAX_QUEUE_BYTES.
    waiting_body: WaitingBody | None = None
    # Whether it has passed its key's quota. A list of prompts is checked, and counted, once.
    is_admitted: bool = False
    # Extra fields for the request's log line.
    logged: dict[str, Any] = field(default_factory=dict)
    _large_body: Body | None = None

    @property
    def scope(self) -> str:
        return self.caller.scope

    async def parse(self, model: type[BodyT]) -> BodyT:
        """Call it once, since a large body's bytes are then let go."""
        if len(self.body) <= LARGE_BODY_BYTES:
            return validate(model, parse_json(self.body))
        postpone_full_collections()
        has_huge_body.set(len(self.body) > HUGE_BODY_BYTES)
        self._large_body = body = await asyncio.to_thread(
            lambda: validate(model, parse_json(self._take_body()))
        )
        return body

    @property
    def is_large(self) -> bool:
        return self._large_body is not None

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body, in a thread if that is large."""
        return await asyncio.to_thread(work) if self.is_large else work()

    def drop_input(self) -> None:
        """Call it once the job holds the input, so that a large request waits with only one copy."""
        if self._large_body is not None:
            self._large_body.drop_input()

    def _take_body(self) -> bytes:
        data, self.body = self.body, b""
        return data
