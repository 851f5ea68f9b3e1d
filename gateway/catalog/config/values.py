"""Parsers for a config's values. Each raises ValueError saying what it expects.

A parser returns None for a value that means "not set", as LocalAI's zeros often do.
"""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, Final

from backends.errors import WorkerError
from backends.markers import MAX_DRY_BREAKER_CHARS, MAX_DRY_BREAKERS
from gateway.settings import values as setting

Parser = Callable[[Any], Any]
_INT32_MAX: Final = 2**31 - 1
_FLOAT32_MAX: Final = 3e38
_MAX_ALIASES: Final = 64
_MAX_WORD_CHARS: Final = 2048


def text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("expected text; put it in quotes if it starts with { or [")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def is_one_line(name: str) -> bool:
    """Unlike `isprintable`, this allows the joiners that emoji and Persian need."""
    if name.isprintable():
        return True
    return not any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in name)


def word(value: Any) -> str | None:
    """A name: one line of text."""
    if len(name := text(value).strip()) > _MAX_WORD_CHARS:
        raise ValueError(f"expected a value of at most {_MAX_WORD_CHARS:,} characters")
    if not is_one_line(name):
        raise ValueError("expected a name on one line")
    return name or None


def boolean(value: Any) -> bool:
    spelling = str(value).strip().lower()
    return setting.boolean({"y": "yes", "n": "no"}.get(spelling, spelling))


def number(low: float = -_FLOAT32_MAX, high: float = _FLOAT32_MAX) -> Parser:
    def parse(value: Any) -> float:
        try:
            result = float(text(value))
        except ValueError:
            result = math.nan
        if not math.isfinite(result):
            raise ValueError("expected a number, such as 0.5")
        _check_range(result, low, high, _FLOAT32_MAX)
        return result

    return parse


def integer(low: int = -_INT32_MAX, high: int = _INT32_MAX) -> Parser:
    def parse(value: Any) -> int:
        # One zero after the point at most: 4.000 is four thousand in much of the world.
        if not (match := re.fullmatch(r"([-+]?\d[\d_]{0,24})(\.0)?", str(value).strip())):
            raise ValueError("expected a whole number")
        result = int(match[1].replace("_", ""))
        _check_range(result, low, high, _INT32_MAX)
        return result

    return parse


def _check_range(value: float, low: float, high: float, unbounded: float) -> None:
    if value < low and high == unbounded:
        raise ValueError(f"expected {low} or more")
    if not low <= value <= high:
        raise ValueError(f"expected a number from {low} to {high}")


def nonzero(parse: Parser) -> Parser:
    return lambda value: parse(value) or None


def positive(parse: Parser) -> Parser:
    return lambda value: result if (result := parse(value)) > 0 else None


def layers(value: Any) -> int | None:
    """A negative count, as llama.cpp's users write for "all", leaves the choice to the engine."""
    count = -1 if str(value).strip().lower() in ("auto", "all") else integer()(value)
    return count if count >= 0 else None


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if (option := str(value).strip().lower()) not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return option

    return parse


def switch(value: Any) -> bool | None:
    """On, off, or None for `auto`."""
    spelling = str(value).strip().lower()
    try:
        return None if spelling == "auto" else boolean({"enabled": 1, "disabled": 0}.get(spelling, spelling))
    except ValueError:
        raise ValueError("expected on, off or auto") from None


def duration(value: Any) -> float:
    return setting.duration(str(value))


def listed(parse: Parser) -> Parser:
    """A list, or one value that stands for a list of one."""

    def parse_all(value: Any) -> list[Any]:
        items = [parse(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
        return [item for item in items if item is not None and item != ""]

    return parse_all


def aliases(value: Any) -> list[str]:
    names: list[str] = listed(word)(value)
    if len(names) > _MAX_ALIASES:
        raise ValueError(f"expected at most {_MAX_ALIASES} names")
    if any("," in name for name in names):
        raise ValueError('expected a list, such as ["a", "b-*"]')
    return names


def breakers(value: Any) -> str:
    """DRY's sequence breakers, as the JSON that the worker takes."""
    texts: list[str] = listed(text)(value)
    if len(texts) > MAX_DRY_BREAKERS or any(len(each) > MAX_DRY_BREAKER_CHARS for each in texts):
        raise ValueError(
            f"expected at most {MAX_DRY_BREAKERS} texts of up to {MAX_DRY_BREAKER_CHARS} characters"
        )
    return json.dumps(texts)


def shares(value: Any) -> list[float]:
    parts = value if isinstance(value, list) else re.split(r"[,/\s]+", text(value).strip())
    return [number(0)(part) for part in parts]


def option(value: Any) -> str | None:
    """`name:value`. With a space after the colon YAML makes that a mapping, which means the same."""
    if isinstance(value, dict) and len(value) == 1:
        return ":".join(text(part) for part in next(iter(value.items())))
    return word(value)


def options(value: Any) -> Any:
    return listed(option)([dict([pair]) for pair in value.items()] if isinstance(value, dict) else value)


def roles(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("expected a mapping such as {user: 'User:'}")
    return {str(role).strip().lower(): text(label) for role, label in value.items()}


def record(*required: str, optional: tuple[str, ...] = ()) -> Parser:
    def parse(value: Any) -> dict[str, str]:
        fields = {str(key).lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
        if not all(text(fields.get(name)) for name in required):
            raise ValueError(f"expected a list of items with {' and '.join(required)}")
        return {name: text(fields.get(name)) for name in (*required, *optional)}

    return parse


def pattern(value: Any) -> str:
    # Few configs have a regex, and the gateway starts sooner without the library.
    from backends.prompt.reply.patterns import compile_go

    try:
        compile_go(text(value))
    except WorkerError as error:
        raise ValueError(f"expected a regular expression ({error.cause.rpartition('wrong: ')[2]})") from None
    return text(value)


def rewrite(value: Any) -> dict[str, str]:
    fields: dict[str, str] = record("key", optional=("value",))(value)
    pattern(fields["key"])
    return fields


def override(value: Any) -> str:
    if not re.fullmatch(r"[^=]+=(int|float|bool|str):.*", entry := word(value) or ""):
        raise ValueError("expected key=type:value, with the type int, float, bool or str")
    return entry


def usecase(value: Any) -> str:
    return text(value).strip().lower().removeprefix("flag_")
