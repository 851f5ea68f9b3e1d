"""The regular expressions of a LocalAI config, which are written for Go."""

from functools import lru_cache
from typing import Final

import regex

from backends.errors import WorkerError

# Go's engine cannot backtrack for ever; this one can, on the thread that serves every stream.
TIMEOUT_S: Final = 1.0
_PIECE: Final = regex.compile(
    r"\\Q(.*?)(?:\\E|\Z)|\\x\{(\w+)\}|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\$", regex.S
)
_REFERENCE: Final = regex.compile(r"\$(?:\{(\w+)\}|(\w+)|\$)")


@lru_cache(maxsize=256)
def compile_go(pattern: str) -> regex.Pattern[str]:
    multiline = regex.search(r"\(\?[isU]*m", pattern)

    def translate(piece: regex.Match[str]) -> str:
        if piece[1] is not None:
            return regex.escape(piece[1])
        if piece[2]:
            return regex.escape(chr(int(piece[2], 16)))
        return r"\Z" if piece[0] == r"\z" or (piece[0] == "$" and not multiline) else piece[0]

    try:
        return regex.compile(_PIECE.sub(translate, pattern))
    except (regex.error, ValueError) as error:
        cause = f"The regular expression {pattern!r} in the model's config is wrong: {error}"
        raise WorkerError("model_config_invalid", cause, "Correct it in the model's YAML file") from None


def replace_all(pattern: str, replacement: str, text: str) -> str:
    """Replace as Go does, with `$1` and `${name}`; a group that does not exist is empty."""

    def expand(match: regex.Match[str]) -> str:
        def group(reference: regex.Match[str]) -> str:
            name = reference[1] or reference[2]
            if name is None:
                return "$"
            try:
                return match[int(name) if name.isdecimal() else name] or ""
            except IndexError:
                return ""

        return _REFERENCE.sub(group, replacement)

    return compile_go(pattern).sub(expand, text, timeout=TIMEOUT_S)


def find_all(pattern: str, text: str) -> list[regex.Match[str]]:
    return list(compile_go(pattern).finditer(text, timeout=TIMEOUT_S))
