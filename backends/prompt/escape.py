"""Keeps a caller's text from becoming control tokens on its way through a template.

Before rendering, a mark goes after each character that could open such a token. Whatever the template then
does (join parts, cut words out, write JSON), the tokens that stand unbroken in its output are its own.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

from backends.prompt.budget import check_time

# Cuneiform signs: printable, so that `repr` and JSON leave them alone, and without letter case.
MARK: Final = "\U00012399"
ESCAPE: Final = "\U00012398"
PICTURE: Final = re.compile(f"{ESCAPE}p(\\d+);")
# Stands for a picture in a prompt that is plain text, as in llama.cpp.
MEDIA_MARKER: Final = "<__media__>"
_BRACKETS: Final = "<[]"
_CHECK_CHARS: Final = 1 << 14


def picture_placeholder(index: int) -> str:
    return f"{ESCAPE}p{index};"


def restore(text: str) -> str:
    """Undo `Escaper.text`."""
    return text.replace(MARK, "").replace(ESCAPE + "1", MARK).replace(ESCAPE + "0", ESCAPE)


class Escaper:
    """Guards the given token texts."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        self._tokens = frozenset(token for token in tokens if token.strip())
        self._openers = {token[0] for token in self._tokens if token[0] in _BRACKETS}
        # Marking every letter would blind a template's comparisons, so these are marked only when whole.
        self._wordlike = [token for token in self._tokens if token[0] not in _BRACKETS]
        # An index by first characters: one pattern of thousands of tokens would slow the worker's start.
        lengths: dict[str, set[int]] = {}
        for token in self._tokens:
            lengths.setdefault(token[:2], set()).add(len(token))
        self._lengths = {head: sorted(sizes, reverse=True) for head, sizes in lengths.items()}
        heads = sorted(lengths, key=len, reverse=True)
        self._head = re.compile("|".join(map(re.escape, heads)) or "(?!)")

    def text(self, text: str) -> str:
        # A template may supply the brackets itself, as in `<|{{ name }}|>`.
        bare_name = f"<|{text}|>" in self._tokens or f"<{text}>" in self._tokens
        text = text.replace(ESCAPE, ESCAPE + "0").replace(MARK, ESCAPE + "1")
        for token in self._wordlike:
            text = text.replace(token, token[0] + MARK + token[1:])
        for opener in self._openers:
            text = text.replace(opener, opener + MARK)
        return text + MARK if bare_name else text

    def data(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        return value

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each unbroken token, the longest where several begin together."""
        position = check_at = 0
        while head := self._head.search(text, position):
            start = head.start()
            position = start + 1
            if start > check_at:
                check_time()
                check_at = start + _CHECK_CHARS
            for length in self._lengths[head[0]]:
                token = text[start : start + length]
                if token in self._tokens and not (length == 1 and text.startswith(MARK, start + 1)):
                    position = start + len(token)
                    yield start, position
                    break


def plain_prompt(text: str) -> str:
    """An escaped prompt as its author wrote it, with a marker for each picture."""
    return restore(PICTURE.sub(MEDIA_MARKER, text))
