"""The functions that a template may call: Go's own, Ollama's, and some of Sprig's."""

import math
import operator
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Final
from urllib.parse import quote_plus

from backends.prompt.budget import check_size
from backends.prompt.escape import restore
from backends.prompt.gotemplate import strings
from backends.prompt.gotemplate.printing import quoted, sprint, sprintf, sprintln
from backends.prompt.gotemplate.values import Struct, show, to_json, type_name

_KINDS: Final = {"s": str, "i": int, "b": bool, "l": list, "m": dict}
_TYPESCRIPT: Final = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    "integer": "number",
    "array": "any[]",
    "object": "Record<string, any>",
}
_HTML: Final = str.maketrans(
    {"<": "&lt;", ">": "&gt;", "&": "&amp;", "'": "&#39;", '"': "&#34;", "\0": "\ufffd"}
)
# The parts of Go's reference time, longest first, as `strftime` has them.
_DATE_PARTS: Final = dict(
    pair.split("=")
    for pair in """January=%B Monday=%A -0700=%z 2006=%Y Jan=%b Mon=%a MST=%Z 01=%m 02=%d 03=%I 04=%M 05=%S
    06=%y 15=%H PM=%p _2=%e 1=%-m 2=%-d 3=%-I""".split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class Builtin:
    # A letter of `_KINDS`, or `a` for any, for each parameter. `*` allows any number of further values.
    parameters: str
    function: Callable[..., Any]

    def __call__(self, values: list[Any]) -> Any:
        kinds = self.parameters.rstrip("*")
        if len(values) < len(kinds) or (len(values) > len(kinds) and kinds == self.parameters):
            raise ValueError(f"it takes {len(kinds)} values, not {len(values)}")
        for index, (kind, value) in enumerate(zip(kinds, values, strict=False)):
            if kind == "m" and value is None:
                values[index] = {}
            elif kind in _KINDS and not _is_kind(value, _KINDS[kind]):
                raise ValueError(f"it takes a {type_name(_KINDS[kind]())}, not a {type_name(value)}")
        return self.function(*values)


def _is_kind(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and (kind is bool or not isinstance(value, bool))


def _bare(value: Any) -> Any:
    return restore(value) if isinstance(value, str) else value


def _equal(left: Any, right: Any) -> bool:
    if left is None or right is None:
        return left is right
    if type(left) is not type(right) or isinstance(left, list | dict):
        raise ValueError(f"a {type_name(left)} cannot be compared with a {type_name(right)}")
    return bool(_bare(left) == _bare(right))


def _ordering(compare: Callable[[Any, Any], bool]) -> Builtin:
    def ordered(left: Any, right: Any) -> bool:
        if type(left) is not type(right) or type(left) not in (str, int, float):
            raise ValueError(f"a {type_name(left)} and a {type_name(right)} have no order")
        return compare(_bare(left), _bare(right))

    return Builtin("aa", ordered)


def _length(value: Any) -> int:
    return strings.size_bytes(value) if isinstance(value, str) else len(value)


def _index(value: Any, *keys: Any) -> Any:
    if value is None:
        raise ValueError("the value is nil")
    for key in keys:
        if isinstance(value, dict) and isinstance(key, str):
            value = value.get(key)
        elif isinstance(value, list | str) and type(key) is int and 0 <= key < _length(value):
            value = value[key] if isinstance(value, list) else restore(value).encode()[key]
        else:
            raise ValueError(f"this {type_name(value)} has no item {show(key)}")
    return value


def _slice(items: list[Any], start: Any = 0, end: Any = None) -> list[Any] | None:
    """Sprig's, which hides Go's own and takes no string."""
    first, last = _integer(start), len(items) if end is None else _integer(end)
    if items and not 0 <= first <= last <= len(items):
        raise ValueError(f"the range {first} to {last} is outside the list")
    return items[first:last] if items else None


def _integer(value: Any) -> int:
    """What cannot be read as a number counts as zero."""
    if isinstance(value, str):
        whole = re.fullmatch(r"([-+]?[0-9]{1,18})(\.0+)?", value)
        return int(whole[1]) if whole else 0
    return int(value) if isinstance(value, int | float) else 0


def _arithmetic(parameters: str, combine: Callable[[list[int]], int]) -> Builtin:
    return Builtin(parameters, lambda *values: (combine([*map(_integer, values)]) + 2**63) % 2**64 - 2**63)


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _texts(value: Any) -> list[str]:
    return [show(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def _join(separator: str, value: Any) -> str:
    texts = _texts(value)
    check_size(len(texts) * len(separator))
    return separator.join(texts)


def _until(count: int) -> list[int]:
    check_size(abs(count) * 32)
    return list(range(0, count, -1 if count < 0 else 1))


def _date(layout: str, when: Any) -> str:
    moment = time.localtime(when if type(when) is int else None)
    return re.sub("|".join(_DATE_PARTS), lambda part: time.strftime(_DATE_PARTS[part[0]], moment), layout)


def _typescript_type(schema: Any) -> str:
    fields = schema.fields if isinstance(schema, Struct) else {}
    if choices := fields.get("AnyOf"):
        return " | ".join(map(_typescript_type, choices))
    return " | ".join(_TYPESCRIPT.get(name, "any") for name in _texts(fields.get("Type"))) or "any"


def _printed(values: tuple[Any, ...]) -> str:
    return sprint(*("<no value>" if value is None else value for value in values))


FUNCTIONS: Final = {
    "not": Builtin("a", lambda value: not value),
    "eq": Builtin("aa*", lambda left, *others: any(_equal(left, right) for right in others)),
    "ne": Builtin("aa", lambda left, right: not _equal(left, right)),
    **{name: _ordering(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "len": Builtin("a", _length),
    "index": Builtin("a*", _index),
    "print": Builtin("*", sprint),
    "println": Builtin("*", sprintln),
    "printf": Builtin("s*", sprintf),
    "html": Builtin("*", lambda *values: _printed(values).translate(_HTML)),
    "urlquery": Builtin("*", lambda *values: quote_plus(restore(_printed(values)))),
    "toJson": Builtin("a", to_json),
    "toRawJson": Builtin("a", lambda value: to_json(value, escape_html=False)),
    "toPrettyJson": Builtin("a", lambda value: to_json(value, indent="")),
    "toString": Builtin("a", show),
    "trim": Builtin("s", str.strip),
    "trimAll": Builtin("ss", strings.trim_all),
    "trimPrefix": Builtin("ss", strings.trim_prefix),
    "trimSuffix": Builtin("ss", strings.trim_suffix),
    "upper": Builtin("s", strings.upper),
    "lower": Builtin("s", str.lower),
    "title": Builtin("s", strings.title),
    "repeat": Builtin("is", strings.repeat),
    "trunc": Builtin("is", strings.truncate),
    "substr": Builtin("iis", strings.substring),
    "replace": Builtin("sss", strings.replace),
    "indent": Builtin("is", strings.indent),
    "nindent": Builtin("is", lambda width, text: "\n" + strings.indent(width, text)),
    "contains": Builtin("ss", lambda part, text: restore(part) in restore(text)),
    "hasPrefix": Builtin("ss", lambda part, text: restore(text).startswith(restore(part))),
    "hasSuffix": Builtin("ss", lambda part, text: restore(text).endswith(restore(part))),
    "quote": Builtin("*", lambda *values: " ".join(map(quoted, _texts(list(values))))),
    "squote": Builtin("*", lambda *values: " ".join(f"'{text}'" for text in _texts(list(values)))),
    "cat": Builtin("*", lambda *values: _join(" ", list(values))),
    "join": Builtin("sa", _join),
    "splitList": Builtin("ss", strings.split),
    "int": _arithmetic("a", sum),
    "add1": _arithmetic("a", lambda numbers: numbers[0] + 1),
    "add": _arithmetic("*", sum),
    "sub": _arithmetic("aa", lambda numbers: numbers[0] - numbers[1]),
    "mul": _arithmetic("a*", math.prod),
    "div": _arithmetic("aa", lambda numbers: _quotient(*numbers)),
    "mod": _arithmetic("aa", lambda numbers: numbers[0] - numbers[1] * _quotient(*numbers)),
    "max": _arithmetic("a*", max),
    "min": _arithmetic("a*", min),
    "until": Builtin("i", _until),
    "empty": Builtin("a", lambda value: not value),
    "default": Builtin("a*", lambda fallback, *given: given[0] if given and given[0] else fallback),
    "coalesce": Builtin("*", lambda *values: next(filter(None, values), None)),
    "ternary": Builtin("aab", lambda yes, no, condition: yes if condition else no),
    "list": Builtin("*", lambda *values: list(values)),
    "first": Builtin("l", lambda items: items[0] if items else None),
    "last": Builtin("l", lambda items: items[-1] if items else None),
    "rest": Builtin("l", lambda items: items[1:]),
    "slice": Builtin("l*", _slice),
    "append": Builtin("la", lambda items, item: [*items, item]),
    "has": Builtin(
        "al", lambda one, items: any(type(i) is type(one) and _bare(i) == _bare(one) for i in items)
    ),
    "dict": Builtin("*", lambda *pairs: dict(zip_longest(map(show, pairs[::2]), pairs[1::2], fillvalue=""))),
    "get": Builtin("ms", lambda mapping, key: mapping.get(key, "")),
    "hasKey": Builtin("ms", lambda mapping, key: key in mapping),
    "keys": Builtin("m", sorted),
    "sortAlpha": Builtin("l", lambda items: sorted(_texts(items), key=restore)),
    # A time is its count of seconds, which only `date` makes sense of.
    "now": Builtin("", lambda: int(time.time())),
    "date": Builtin("sa", _date),
    # Ollama's.
    "json": Builtin("a", to_json),
    "currentDate": Builtin("*", lambda *_: _date("2006-01-02", None)),
    "yesterdayDate": Builtin("*", lambda *_: _date("2006-01-02", int(time.time()) - 24 * 3600)),
    "toTypeScriptType": Builtin("a", _typescript_type),
}
