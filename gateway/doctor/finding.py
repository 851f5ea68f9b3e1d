"""One result of a check."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True, slots=True)
class Finding:
    """An error will make requests fail; a warning means slow or unexpected behaviour. Both have a remedy."""

    check: str
    status: Literal["ok", "warning", "error"]
    message: str
    remedy: str = ""

    @classmethod
    def ok(cls, check: str, message: str) -> Self:
        return cls(check, "ok", message)

    @classmethod
    def warning(cls, check: str, message: str, remedy: str) -> Self:
        return cls(check, "warning", message, remedy)

    @classmethod
    def error(cls, check: str, message: str, remedy: str) -> Self:
        return cls(check, "error", message, remedy)
