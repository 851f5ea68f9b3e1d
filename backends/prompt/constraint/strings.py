"""A string's `format` and `pattern`, as a grammar can hold them."""

import re
from typing import Any, Final

_IN_GRAMMAR: Final = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
# A format that the grammar lacks, to one that it has and whose every value fits.
_NARROWER: Final = {
    **dict.fromkeys(("uri-reference", "iri", "iri-reference", "uri-template", "url"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
    "ipvanyaddress": "ipv4",
    "guid": "uuid",
}
# llguidance allows the year 0, a 61st second, any 29 February and endless durations, which clients refuse.
_YEAR: Final = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH: Final = "(0[48]|[2468][048]|[13579][26])"
_DAY: Final = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE: Final = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE: Final = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME: Final = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_HOURS: Final = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION: Final = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]{1,5}")
_PATTERNS: Final = {
    "duration": f"^{_DURATION}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    **{
        f"uuid{v}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{v}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for v in "1345678"
    },
    "json-pointer": "^(/([^/~]|~[01])*)*$",
    "relative-json-pointer": "^(0|[1-9][0-9]*)(#|(/([^/~]|~[01])*)*)$",
    "regex": r"^\^?(([\w ,:@.-]|\\[dws.]|\[\^?(a-z|A-Z|0-9|_)+\])[*+?]?)+\$?$",
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}
_PATTERN_PIECE: Final = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_SPELLING: Final = re.compile(
    r"""
    \\[pPux]\{[^{}]*\} | \\.
    | \[\^\](?![^\[]*\])                             # any character, unless a later ] makes it Python's class
    | \[\^?+\]?+(?:\\.|\[:\^?\w+:\]|[^\]\\])*+\]?    # a class
    | \{\d*+,?\d*+\} | \{
    """,
    re.DOTALL | re.VERBOSE,
)
_IN_CLASS: Final = re.compile(r"\\.|\[:\^?\w+:\]|[\[&~]", re.DOTALL)
_ESCAPES: Final = {r"\<": "<", r"\>": ">"}
_RESPELT: Final = {**_ESCAPES, r"\Z": "$", "[^]": r"[\s\S]", "{": r"\{", "{}": r"\{\}"}
_RESPELT_IN_CLASS: Final = {**_ESCAPES, r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}


def narrow_format(node: dict[str, Any]) -> str | None:
    """Rewrite the node's `format` for the grammar. Returns its name if nothing can hold a value to it."""
    name = node.get("format")
    if not isinstance(name, str):
        return None
    del node["format"]
    if name in _PATTERNS and not node.keys() & {"pattern", "enum", "const"}:
        node["pattern"] = _PATTERNS[name]
    elif name in _IN_GRAMMAR or name in _NARROWER:
        node["format"] = _NARROWER.get(name, name)
    elif not node.keys() & {"pattern", "enum", "const"}:
        return name
    return None


def respelt(pattern: str) -> str:
    """Rewrite what JavaScript or Python allows and the grammar's engine, Rust's, refuses or misreads."""
    return _SPELLING.sub(lambda found: _RESPELT.get(found[0]) or _respelt_piece(found[0]), pattern)


def _respelt_piece(piece: str) -> str:
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("["):
        return "[" + _IN_CLASS.sub(lambda found: _RESPELT_IN_CLASS.get(found[0], found[0]), piece[1:])
    return piece


def without_lookaround(pattern: str) -> str:
    """A pattern that matches at least what this one does, with nothing that needs backtracking."""
    kept = []
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        if depth or (piece.startswith("(?") and len(piece) > 2):
            depth += 1 if piece[0] == "(" else -1 if piece == ")" else 0
        elif re.fullmatch(r"\\[1-9]", piece):
            kept.append("(?:.*)")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return pattern if depth else "".join(kept)
