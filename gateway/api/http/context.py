"""One HTTP request, as a handler sees it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import FormData
from starlette.requests import Request

from gateway.api.http.body import BodyT, parse_json, validate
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
    # A hash of the caller's API key. It keeps each caller's prompt cache and stored responses separate.
    scope: str = ""
    # Extra fields for the request's log line.
    logged: dict[str, Any] = field(default_factory=dict)

    async def parse(self, model: type[BodyT]) -> BodyT:
        if len(self.body) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(lambda: validate(model, parse_json(self.body)))
        return validate(model, parse_json(self.body))
