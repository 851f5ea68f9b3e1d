"""Words a server's failures for the client. The server's key never appears in them."""

import json
import re
from contextlib import suppress
from typing import Final

from backends.errors import WorkerError
from backends.external.program import HIDDEN
from backends.media.options import config_of
from backends.protocol import worker_pb2 as pb

MAX_QUOTED_CHARS: Final = 500
MAX_RETRY_AFTER_S: Final = 86400
# vLLM has no code for it, and has worded it in several ways.
_OVERFLOW: Final = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|model) length|exceeds the .{0,20}context"
    r"|context length is only|max_model_len|max_tokens must be at least 1, got -|too large to process",
    re.IGNORECASE,
)
_SEE_LOG: Final = "See that backend's own log"


def unsupported(what: str, param: str) -> WorkerError:
    cause = f"This model's external backend cannot {what}"
    return WorkerError("unsupported_operation", cause, f"Leave out {param}, or use another model", param)


class Failures:
    def __init__(self, spec: pb.ModelSpec, url: str, key: str) -> None:
        self._spec, self._key = spec, key
        self._who = f"The external backend {spec.backend!r} at {url}"

    def unreachable(self, error: Exception) -> WorkerError:
        while error.__cause__ or (error.__context__ and not isinstance(error, OSError)):
            error = error.__cause__ or error.__context__  # type: ignore[assignment]
        cause = f"{self._who} cannot be reached: {self.quote(str(error)) or 'the connection timed out'}"
        return WorkerError(
            "external_backend_unreachable", cause, "Start it, or correct EXTERNAL_HTTP_BACKENDS"
        )

    def silent(self, what: str, setting: str) -> WorkerError:
        remedy = (
            f"{_SEE_LOG}; if it is only slow, raise {setting}, or lower `parallel` in {config_of(self._spec)}"
        )
        return WorkerError("external_backend_timeout", f"{self._who} {what}", remedy)

    def broken(self, what: str) -> WorkerError:
        return WorkerError("external_backend_failed", f"{self._who} {what}", _SEE_LOG)

    def misconfigured(self, what: str, remedy: str) -> WorkerError:
        return WorkerError("external_backend_misconfigured", f"{self._who} {what}", remedy)

    def of_status(self, status: int, path: str, body: str, retry_after: str = "") -> WorkerError:
        said = self.quote(_message(body)) or "no reason"
        if status in (401, 403):
            # Its words are left out, since some servers quote part of the key.
            what = "rejected its key" if self._key else "asks for a key"
            remedy = f"The operator must set {self._spec.backend}:KEY in EXTERNAL_HTTP_KEYS"
            return self.misconfigured(f"{what} (HTTP {status})", remedy)
        if status < 400 or (path == "/models" and status < 500 and status != 429):
            remedy = "Correct its URL in EXTERNAL_HTTP_BACKENDS; it usually ends in /v1"
            return self.misconfigured(f"answered {path} with HTTP {status}", remedy)
        if status == 404 and re.search(r"\bmodel", said, re.IGNORECASE):
            remedy = f"Set parameters.model in {config_of(self._spec)} to a name in that server's /models"
            return self.misconfigured(f"does not have the model: {said}", remedy)
        if status in (404, 405, 501) or "unsupported_operation" in body:
            cause = f"{self._who} does not offer {path} for this request: {said}"
            return WorkerError("unsupported_operation", cause, "Name a model that supports it", "model")
        if status == 429:
            wait_s = (
                min(int(retry_after), MAX_RETRY_AFTER_S) if re.fullmatch(r"[0-9]{1,9}", retry_after) else 0
            )
            cause = f"{self._who} takes no more requests now: {said}"
            return WorkerError("queue_full", cause, "Try again later", retry_after_s=wait_s)
        if status in (400, 413, 422, 500) and _OVERFLOW.search(body):
            cause = f"The input does not fit the context of {self._spec.name!r}: {said}"
            return WorkerError(
                "context_length_exceeded", cause, "Shorten it, or give that server a larger context"
            )
        if status == 413:
            return WorkerError(
                "request_too_large", f"{self._who} refused the request's size: {said}", "Send less"
            )
        if status in (400, 422):
            cause = f"The external backend refused the request: {said}"
            return WorkerError("invalid_request", cause, "Correct it and send it again")
        return self.broken(f"failed with HTTP {status}: {said}")

    def of_event(self, path: str, error: object) -> WorkerError:
        """An error inside a stream, whose status line has said 200 already."""
        code = error.get("code") if isinstance(error, dict) else None
        body = json.dumps({"error": error})
        if (isinstance(code, int) and code >= 400) or _OVERFLOW.search(body):
            return self.of_status(code if isinstance(code, int) else 400, path, body)
        return self.broken(f"failed during its reply: {self.quote(_message(body))}")

    def quote(self, text: str) -> str:
        # An error body that is quoted whole may have the key as JSON escapes it.
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(spelling, HIDDEN)
        words = " ".join(text.split())[:MAX_QUOTED_CHARS]
        return "".join(filter(str.isprintable, words)).rstrip(".")


def _message(body: str) -> str:
    with suppress(ValueError, RecursionError):
        found = json.loads(body)
        for key in ("error", "message", "detail"):
            found = found.get(key, found) if isinstance(found, dict) else found
        if isinstance(found, str):
            return found
    return body
