"""llama-server's error shape, whose `code` is the HTTP status."""

from typing import Final

from gateway.api.common.wire import Json
from gateway.errors import YardError

_TYPES: Final = {
    "context_length_exceeded": "exceed_context_size_error",
    "unsupported_operation": "not_supported_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    503: "unavailable_error",
}


def llama_server_error(error: YardError) -> Json:
    general = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _TYPES.get(error.code) or _TYPES.get(error.status, general)
    details = {"code": error.status, "message": str(error), "type": kind}
    return {"error": details | {"param": error.param, "reason": error.code}}
