"""Parsers for values as people type them. Each raises ValueError saying what it expects."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|m|h|d)\s*")
# Service units and `docker --env-file` pass these on as they were typed.
_UNEXPANDED = re.compile(r"\$\{\w.*\}|(^|/)(\$\(.*\)|\$[A-Z_][A-Z0-9_]*|%[A-Z_]+%)([/\\]|$)")
_QUOTES = tuple("\"'`\u2018\u2019\u201c\u201d")
_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])i?)?b?")


def duration(text: str) -> float:
    """Seconds in `90`, `90s`, `5m`, `1h30m` or `7d`. A negative duration is for ever: infinity."""
    body = text.strip().lower().removeprefix("-")
    if re.fullmatch(r"\d+\.?\d*|\.\d+", body):
        seconds = float(body)
    elif body and not _DURATION_PART.sub("", body):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(body))
    else:
        raise ValueError("expected a duration such as 90, 90s or 5m")
    return math.inf if seconds and text.strip().startswith("-") else seconds


def deadline(text: str) -> float:
    seconds = duration(text)
    if not 0 < seconds < math.inf:
        raise ValueError("expected a duration above zero, such as 90, 90s or 5m")
    return seconds


def size(text: str) -> int:
    """Bytes in `512MiB` or `2G`; units are powers of 1024. A bare number is in MiB, as in LocalAI."""
    text = text.strip().lower()
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError("expected a size such as 512MiB or 2GiB")
    unit = match[2] or (" " if text.endswith("b") else "m")
    return int(float(match[1]) * 1024 ** " kmgt".index(unit))


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "t", "true", "yes", "on", "0", "f", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "t", "true", "yes", "on")


def integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d+", text.strip()):
        raise ValueError("expected a whole number")
    return int(text)


def count(text: str) -> int:
    if (number := integer(text)) < 0:
        raise ValueError("expected a whole number, zero or more")
    return number


def path(text: str) -> Path:
    if not os.path.lexists(text):
        _check_plain(text)
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("expected a path, but there is no such home folder") from None


def _check_plain(text: str) -> None:
    if _UNEXPANDED.search(text):
        raise ValueError("expected a value, but it holds a variable that nothing has expanded")
    if text.startswith(_QUOTES) and text.endswith(_QUOTES):
        raise ValueError("expected a value without quotes around it")


def words(text: str) -> tuple[str, ...]:
    """The items of `a,b` or of `["a", "b"]`."""
    # An IPv6 address may stand in brackets too, and a password may start with one.
    is_json = re.match(r"""\[(?![0-9a-fA-F.]*:[0-9a-fA-F.]*:)(\s*["']|.*\]$)""", text, re.DOTALL)
    try:
        items = json.loads(text) if is_json else text.split(",")
    except (ValueError, RecursionError):
        items = None
    if items is None or not all(isinstance(item, str) for item in items):
        raise ValueError('expected a list such as a,b or ["a", "b"]')
    for item in (text, *items):
        _check_plain(item.strip())
    return tuple(item.strip() for item in items if item.strip())


def keys(text: str) -> tuple[str, ...]:
    """A list of at least one key. The error never quotes a key."""
    if not (found := words(text)):
        raise ValueError("expected at least one key")
    if not all(key.isprintable() for key in found):
        raise ValueError("expected keys without line breaks or invisible characters")
    return found


def named_targets(text: str) -> dict[str, str]:
    pairs = [word.partition(":") for word in words(text)]
    if not all(name and target for name, _, target in pairs):
        raise ValueError("expected a comma-separated list of name:target")
    return {name.lower(): _anchored(target) for name, _, target in pairs}


def _anchored(target: str) -> str:
    """Make a target that starts with a file's path absolute, since workers start in another folder."""
    file, colon, rest = target.partition(":")
    return f"{path(file)}{colon}{rest}" if path(file).is_file() else target


def json_objects(text: str) -> tuple[dict[str, Any], ...]:
    try:
        items = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected a JSON list of objects ({error})") from None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("expected a JSON list of objects")
    return tuple(items)


class HttpsAddress(tuple[str, int]):
    """A host and port that were written with https://."""


def address(text: str) -> tuple[str, int]:
    """Host and port. `:8080` means every interface, as in LocalAI."""
    if text.strip().startswith("https://"):
        rest = text.strip().removeprefix("https://").rstrip("/")
        if "/" in rest or not rest:
            raise ValueError("expected https://HOST or https://HOST:PORT, without a path")
        return HttpsAddress(address(rest if re.search(r":[^\]]*$", rest) else f"{rest}:443"))
    host, colon, port = text.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]") or "0.0.0.0", int(port)
