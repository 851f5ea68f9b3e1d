"""String functions that skip the marks of escaped text, and leave them in place."""

import re
from typing import Final

from backends.prompt.budget import check_size
from backends.prompt.escape import ESCAPE, MARK, restore

# One character of the caller's text, or one picture.
_CHARACTER: Final = re.compile(f"(?:{ESCAPE}(?:[01]|p\\d+;)|.){MARK}*", re.DOTALL)


def _pattern(text: str) -> str:
    return "".join(f"{re.escape(char)}{MARK}*" for char in text.replace(MARK, ""))


def size_bytes(text: str) -> int:
    return len(restore(text).encode())


def cut(text: str, start: int, end: int) -> str:
    """Go's `text[start:end]`, less any character that it would split."""
    if not 0 <= start <= end <= size_bytes(text):
        raise ValueError(f"the range {start} to {end} is outside the text")
    kept, offset = [], 0
    for char in _CHARACTER.finditer(text):
        after = offset + size_bytes(char[0])
        if after > end:
            break
        if offset >= start:
            kept.append(char[0])
        offset = after
    return "".join(kept)


def truncate(count: int, text: str) -> str:
    size = size_bytes(text)
    return cut(text, 0, min(count, size)) if count >= 0 else cut(text, max(size + count, 0), size)


def substring(start: int, end: int, text: str) -> str:
    size = size_bytes(text)
    return cut(text, 0, end) if start < 0 else cut(text, start, end if 0 <= end <= size else size)


def split(separator: str, text: str) -> list[str]:
    return re.split(_pattern(separator), text) if separator else _CHARACTER.findall(text)


def replace(old: str, new: str, text: str) -> str:
    pieces = split(old, text) if old else ["", *split("", text), ""]
    check_size(len(pieces) * len(new))
    return new.join(pieces)


def trim_prefix(prefix: str, text: str) -> str:
    return re.sub(rf"\A{_pattern(prefix)}", "", text, count=1)


def trim_suffix(suffix: str, text: str) -> str:
    return re.sub(rf"{_pattern(suffix)}\Z", "", text, count=1)


def trim_all(characters: str, text: str) -> str:
    pieces, unwanted = split("", text), set(restore(characters))
    kept = [index for index, piece in enumerate(pieces) if restore(piece) not in unwanted]
    return "".join(pieces[kept[0] : kept[-1] + 1]) if kept else ""


def repeat(count: int, text: str) -> str:
    if count < 0:
        raise ValueError("the count is negative")
    check_size(count * len(text))
    return text * count


def indent(width: int, text: str) -> str:
    padding = repeat(width, " ")
    return padding + replace("\n", "\n" + padding, text)


def title(text: str) -> str:
    return re.sub(f"(?:(?<![\\w\\x80-\\U0010ffff])|(?<=[\\s{MARK}]))\\w", lambda first: upper(first[0]), text)


def upper(text: str) -> str:
    """Letter for letter, so that `ß` stays one letter; a picture's placeholder keeps its case."""
    letters = (capital if len(capital := char.upper()) == 1 else char for char in text)
    return "".join(letters).replace(ESCAPE + "P", ESCAPE + "p")
