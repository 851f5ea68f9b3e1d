"""The one error type of the gateway. Each dialect formats it in its own way."""

import errno
import logging
from typing import Final

STATUS: Final = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unsupported_operation": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "client_timeout": 408,
    "conflict": 409,
    "request_too_large": 413,
    "unsupported_encoding": 415,
    "queue_full": 429,
    "quota_exceeded": 429,
    "request_cancelled": 499,
    "internal_error": 500,
    "template_failed": 500,
    "worker_crashed": 502,
    "external_backend_failed": 502,
    "external_backend_unreachable": 502,
    "external_backend_misconfigured": 502,
    "download_failed": 502,
    "model_load_failed": 503,
    "model_config_invalid": 503,
    "shutting_down": 503,
    "too_many_open_files": 503,
    "worker_stalled": 504,
    "queue_timeout": 504,
    "external_backend_timeout": 504,
    "disk_full": 507,
}
# The same request may succeed later. Every other failure would repeat, unless its error says otherwise.
RETRYABLE: Final = {
    "client_timeout",
    "conflict",
    "queue_full",
    "external_backend_failed",
    "external_backend_unreachable",
    "download_failed",
    "shutting_down",
    "too_many_open_files",
    "queue_timeout",
}


class YardError(Exception):
    """A failure the user can act on. Cause and remedy are sentences without a closing full stop."""

    def __init__(
        self,
        code: str,
        cause: str,
        remedy: str,
        *,
        param: str | None = None,
        status: int | None = None,
        retry_after_s: int | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(" ".join(f"{part.rstrip('.')}." for part in (cause, remedy) if part))
        self.code = code
        self.cause = cause
        self.remedy = remedy
        self.param = param
        self.status = status or STATUS.get(code, 500)
        self.retry_after_s = retry_after_s
        self.retryable = code in RETRYABLE if retryable is None else retryable

    def with_retryable(self, retryable: bool) -> "YardError":
        """A copy, since all the requests of a failed worker share one error."""
        return YardError(
            self.code,
            self.cause,
            self.remedy,
            param=self.param,
            status=self.status,
            retry_after_s=self.retry_after_s,
            retryable=retryable,
        )


def is_out_of_descriptors(error: Exception) -> bool:
    """Such a failure says nothing about the file, so it must not be blamed on it or remembered."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def save_failed(error: OSError, what: str, folder: object, remedy: str) -> YardError:
    if is_out_of_descriptors(error):
        return as_yard_error(error)
    code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "internal_error"
    return YardError(code, f"The {what} cannot be saved in {folder}: {error.strerror}", remedy)


def as_yard_error(error: Exception) -> YardError:
    """Convert any exception for the client. An unexpected one is logged with its stack trace."""
    if isinstance(error, YardError):
        return error
    if is_out_of_descriptors(error):
        return YardError(
            "too_many_open_files",
            "The server has run out of file descriptors",
            "Try again shortly, or raise its limit with `ulimit -n` or systemd's LimitNOFILE",
            retry_after_s=1,
        )
    logging.getLogger(__name__).error("unexpected failure", exc_info=error)
    return YardError(
        "internal_error",
        f"The gateway failed with {type(error).__name__}",
        "This is a bug; please report it with the server's log",
    )
