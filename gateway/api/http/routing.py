"""How a route module declares its endpoints."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import Response

from gateway.api.http.context import RequestContext
from gateway.errors import YardError

Handler = Callable[[RequestContext], Awaitable[Response]]
ErrorShape = Callable[[YardError], dict[str, Any]]
Access = Literal["public", "user", "admin"]

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def openai_error(error: YardError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


@dataclass(frozen=True)
class Endpoint:
    method: str
    # The first path is the documented one; the rest are aliases.
    paths: tuple[str, ...]
    handler: Handler
    errors: ErrorShape
    access: Access = "user"
    # Describes the JSON body in the OpenAPI document.
    body: type[BaseModel] | None = None
    # Polled routes log a success only at the debug level.
    polled: bool = False
    # Its form may be as large as AUDIO_UPLOAD_LIMIT.
    takes_audio: bool = False


class Router:
    """Collects a module's endpoints. A GET endpoint answers HEAD too."""

    def __init__(self, errors: ErrorShape = openai_error) -> None:
        self.errors = errors
        self.endpoints: list[Endpoint] = []
        self.get = _Registrar(self, "GET")
        self.post = _Registrar(self, "POST")
        self.delete = _Registrar(self, "DELETE")

    def include(self, *others: "Router") -> None:
        self.endpoints += [endpoint for other in others for endpoint in other.endpoints]


@dataclass(frozen=True)
class _Registrar:
    router: Router
    method: str

    def __call__(
        self,
        *paths: str,
        access: Access = "user",
        body: type[BaseModel] | None = None,
        errors: ErrorShape | None = None,
        polled: bool = False,
        takes_audio: bool = False,
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            shape = errors or self.router.errors
            endpoint = Endpoint(self.method, paths, handler, shape, access, body, polled, takes_audio)
            self.router.endpoints.append(endpoint)
            return handler

        return register
