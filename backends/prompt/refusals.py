"""Errors that several parts of the prompt code raise."""

import json
from typing import Any, NoReturn

from backends.errors import WorkerError


def invalid(cause: str, remedy: str, *, param: str) -> WorkerError:
    return WorkerError("invalid_request", cause, remedy, param)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def strict_json(text: str) -> Any:
    """Parse JSON that any other parser would accept too. Raises ValueError."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_object(text: str, what: str, param: str) -> dict[str, Any]:
    """Parse a request field that holds a JSON object, or nothing."""
    try:
        value = strict_json(text or "{}")
    except ValueError as error:
        raise invalid(f"{what} is not valid JSON: {error}", "Send a JSON object", param=param) from None
    if not isinstance(value, dict):
        raise invalid(f"{what} is not a JSON object", "Send a JSON object", param=param)
    return value
