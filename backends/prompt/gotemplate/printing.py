"""Go's `fmt`: print, println and printf."""

import re
from typing import Any, Final

from backends.prompt.budget import check_size
from backends.prompt.escape import restore
from backends.prompt.gotemplate.values import Struct, float_text, show, sorted_items, type_name

_VERB: Final = re.compile(r"%([-+0 #]*)(\d*)(?:\.(\d*))?(.?)", re.DOTALL)
_ESCAPES: Final = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))
_VERBS_OF: Final = {str: "vsqx", bool: "vt", int: "vdxXobc", float: "vfFeEg"}
_KNOWN_VERBS: Final = frozenset("".join(_VERBS_OF.values()) + "%T")


def sprint(*values: Any) -> str:
    """A space goes only between two values of which neither is a string."""
    gaps = (
        " " if index and not any(isinstance(each, str) for each in values[index - 1 : index + 1]) else ""
        for index in range(len(values))
    )
    return "".join(gap + show(value) for gap, value in zip(gaps, values, strict=True))


def sprintln(*values: Any) -> str:
    return " ".join(map(show, values)) + "\n"


def quoted(text: str) -> str:
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(char: str) -> str:
    if char in _ESCAPES:
        return "\\" + _ESCAPES[char]
    if char.isprintable():
        return char
    code = ord(char)
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def sprintf(form: str, *values: Any) -> str:
    left = list(values[::-1])

    def fill(match: re.Match[str]) -> str:
        flags, width, precision, verb = match.groups()
        if not verb:
            return "%!(NOVERB)"
        if verb not in _KNOWN_VERBS or "#" in flags or (verb == "v" and "+" in flags):
            raise ValueError(f"the format `{match[0]}` is not supported")
        if verb == "%":
            return "%"
        check_size(max(int(width or 0), int(precision or 0)))
        if not left:
            return f"%!{verb}(MISSING)"
        digits = None if precision is None else int(precision or 0)
        value = left.pop()
        if verb == "T":
            verb, value = "s", type_name(value)
        if value is None and verb != "v":
            return f"%!{verb}(<nil>)"
        return _format(value, verb, flags, int(width or 0), digits)

    text = _VERB.sub(fill, form)
    extra = ("<nil>" if value is None else f"{type_name(value)}={show(value)}" for value in left[::-1])
    return f"{text}%!(EXTRA {', '.join(extra)})" if left else text


def _format(value: Any, verb: str, flags: str, width: int, precision: int | None) -> str:
    def each(item: Any) -> str:
        return "<nil>" if item is None else _format(item, verb, flags, width, precision)

    if isinstance(value, list):
        return f"[{' '.join(map(each, value))}]"
    if isinstance(value, dict):
        return f"map[{' '.join(f'{each(key)}:{each(item)}' for key, item in sorted_items(value))}]"
    if isinstance(value, Struct):
        return f"{{{' '.join(map(each, value.fields.values()))}}}"
    if verb not in _VERBS_OF.get(type(value), "v"):
        return f"%!{verb}({type_name(value)}={_format(value, 'v', flags, width, precision)})"
    sign = ""
    if isinstance(value, str):
        text = value[:precision]
        text = quoted(text) if verb == "q" else restore(text).encode().hex() if verb == "x" else text
    elif isinstance(value, bool) or value is None:
        text = show(value)
    elif verb == "c":
        text = chr(value) if 0 <= value < 0xD800 or 0xE000 <= value <= 0x10FFFF else "\ufffd"
    else:
        sign = "-" if value < 0 else "+" if "+" in flags else " " if " " in flags else ""
        text = _digits(abs(value), verb, precision)
    padding = max(width - len(sign + restore(text)), 0)
    if "-" in flags:
        return sign + text + " " * padding
    return sign + "0" * padding + text if "0" in flags else " " * padding + sign + text


def _digits(value: float, verb: str, precision: int | None) -> str:
    if isinstance(value, int):
        return format(value, "d" if verb == "v" else verb).zfill(precision or 0)
    if verb in "vg":
        return float_text(value) if precision is None else format(value, f".{precision}g")
    return format(value, f".{6 if precision is None else precision}{verb}")
