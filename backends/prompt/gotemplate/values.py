"""Go's values in Python: nil is None, a slice is a list, a map is a dict."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Final

from backends.prompt.escape import restore

_ITEM_WEIGHT: Final = 32
_HTML_SAFE: Final = {ord(char): f"\\u{ord(char):04x}" for char in "<>&"}
_LINE_SAFE: Final = {ord(char): f"\\u{ord(char):04x}" for char in "\u2028\u2029"}
_TYPE_NAMES: Final = {
    str: "string",
    bool: "bool",
    int: "int",
    float: "float64",
    list: "[]interface {}",
    dict: "map[string]interface {}",
    type(None): "<nil>",
}


@dataclass(frozen=True, slots=True)
class Struct:
    """Unlike a map's, its fields keep their order, and an unknown one is an error."""

    fields: Mapping[str, Any]
    # The fields' names in JSON, where they differ.
    tags: Mapping[str, str] = field(default_factory=dict)
    # If set, the struct is printed as JSON, and its JSON is that of this value.
    json: Any = None


class PrintsJson:
    """Marks a list or a map whose Go type has a `String` method that writes JSON."""


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "struct")


def from_json(value: Any) -> Any:
    """Go reads every JSON number as a float."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value.items()}
    return float(value) if type(value) is int and value.bit_length() < 1024 else value


def sorted_items(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(mapping.items(), key=lambda item: restore(item[0]))


def float_text(value: float, plain: range = range(-4, 6), exponent_digits: int = 2) -> str:
    """The shortest form that reads back, with an exponent unless that would be in `plain`."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    number = Decimal(repr(value)).normalize()
    if (exponent := number.adjusted()) in plain:
        return f"{number:f}"
    return f"{number.scaleb(-exponent):f}e{exponent:+0{exponent_digits + 1}d}"


def show(value: Any) -> str:
    """As `%v` prints it."""
    if isinstance(value, str):
        return value
    if isinstance(value, PrintsJson) or (isinstance(value, Struct) and value.json is not None):
        return to_json(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return float_text(value)
    if isinstance(value, list):
        return f"[{' '.join(map(show, value))}]"
    if isinstance(value, dict):
        return f"map[{' '.join(f'{key}:{show(item)}' for key, item in sorted_items(value))}]"
    if isinstance(value, Struct):
        return f"{{{' '.join(map(show, value.fields.values()))}}}"
    return "<nil>" if value is None else str(value)


def to_json(value: Any, escape_html: bool = True, indent: str | None = None) -> str:
    """As `encoding/json` writes it. `indent` is the current line's, or None for one line."""
    if isinstance(value, Struct) and value.json is not None:
        return to_json(value.json, escape_html, indent)
    if isinstance(value, float):
        return float_text(value, range(-6, 21), 1)
    if not isinstance(value, list | dict | Struct):
        text = json.dumps(value, ensure_ascii=False).translate(_LINE_SAFE)
        return text.translate(_HTML_SAFE) if escape_html else text
    inner = None if indent is None else indent + "  "
    if isinstance(value, list):
        brackets, items = "[]", [to_json(item, escape_html, inner) for item in value]
    else:
        pairs = (
            sorted_items(value)
            if isinstance(value, dict)
            else [(value.tags.get(key, key), item) for key, item in value.fields.items()]
        )
        colon = ":" if indent is None else ": "
        brackets = "{}"
        items = [to_json(key, escape_html) + colon + to_json(item, escape_html, inner) for key, item in pairs]
    if indent is None or not items:
        return brackets[0] + ",".join(items) + brackets[1]
    return brackets[0] + ",".join(f"\n{inner}{item}" for item in items) + f"\n{indent}{brackets[1]}"


def weight(value: Any) -> int:
    """About how long the value's text is. A list can double that at no cost in memory."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(weight, value)) + _ITEM_WEIGHT * len(value)
    return len(value) if isinstance(value, str) else 0
