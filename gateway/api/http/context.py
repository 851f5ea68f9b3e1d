"""One HTTP request, as a handler sees it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import FormData
from starlette.requests import Request

from gateway.api.http.body import BodyT, parse_json, validate
from gateway.api.http.waiting_bodies import WaitingBody
from gateway.keys.caller import ANONYMOUS, Caller
from gateway.services import Services

# Validating a larger body on the event loop would delay other streams.
LARGE_BODY_BYTES = 256 * 1024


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

    @property
    def scope(self) -> str:
        return self.caller.scope

    async def parse(self, model: type[BodyT]) -> BodyT:
        if len(self.body) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(lambda: validate(model, parse_json(self.body)))
        return validate(model, parse_json(self.body))
