"""Reads text that is still arriving.

Parsers are generators: one that needs more text yields, and is resumed when there is some. So each reads as
straight-line code, and its result cannot depend on where the tokens happen to split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import Final, TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_STRUCTURE: Final = re.compile(r'["\\{}\[\]]')
_PLACEHOLDER: Final = re.compile(r"\{(?:id|type)\}")
_SCALAR_END: Final = (",", "}", "]")


def find_marker(text: str, start: int, markers: Sequence[str]) -> tuple[int, str]:
    """The first whole marker and its index. With none, "" and the index from which one may yet begin."""
    index, found = len(text), ""
    for marker in markers:
        at = text.find(marker, start)
        if at != -1 and (at < index or (at == index and len(marker) > len(found))):
            index, found = at, marker
    if not found:
        for marker in markers:
            at = text.find(marker[0], max(start, len(text) - len(marker) + 1), index)
            while at != -1 and not marker.startswith(text[at:]):
                at = text.find(marker[0], at + 1, index)
            index = index if at == -1 else at
    return index, found


def discard(_: str) -> None:
    pass


def is_whole_json(text: str) -> bool:
    """Whether an object, list or string that `text` begins is closed. Empty text has begun nothing."""
    scan = Scanner()
    scan.text = text
    if text.lstrip()[:1] not in ('"', "{", "["):
        return bool(text)
    # A parser that wants more text yields None.
    return next(scan.json_value(discard), True) is True


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def next_visible(self) -> Parse[str]:
        """Pass over whitespace, then peek."""
        while (char := (yield from self.peek())).isspace():
            self.position += 1
        return char

    def take(self, literal: str) -> Parse[bool]:
        """Consume `literal` if it comes next."""
        while not self.text.startswith(literal, self.position):
            if self.ended or not literal.startswith(self.text[self.position : self.position + len(literal)]):
                return False
            yield
        self.position += len(literal)
        return True

    def skip(self, literal: str) -> Parse[bool]:
        """Like `take`, whatever the whitespace before and within it."""
        start = self.position
        for char in "".join(literal.split()):
            if (yield from self.next_visible()) != char:
                self.position = start
                return False
            self.position += 1
        return True

    def skip_pattern(self, pattern: str) -> Parse[bool]:
        """Like `skip`, where `{id}` and `{type}` each stand for any word."""
        start = self.position
        for index, literal in enumerate(_PLACEHOLDER.split(pattern)):
            while index and ((char := (yield from self.peek())).isalnum() or char in ("_", "-")):
                self.position += 1
            if not (yield from self.skip(literal)):
                self.position = start
                return False
        return True

    def until(self, markers: Sequence[str], sink: Sink) -> Parse[str]:
        """Pass text to `sink` up to a marker, which is consumed and returned; "" at the end."""
        while True:
            index, marker = find_marker(self.text, self.position, markers)
            self._pass(len(self.text) if self.ended and not marker else index, sink)
            if marker or self.ended:
                self.position += len(marker)
                return marker
            yield

    def before(self, markers: Sequence[str]) -> Parse[str]:
        """The text up to a marker, which stays unread, or up to the end."""
        start = self.position
        marker = yield from self.until(markers, discard)
        self.position -= len(marker)
        return self.text[start : self.position]

    def json_value(self, sink: Sink) -> Parse[None]:
        """Pass one JSON value to `sink`. Only its brackets and quotes are checked."""
        if (yield from self.next_visible()) not in ('"', "{", "["):
            sink((yield from self.before(_SCALAR_END)).strip())
            return
        depth, quoted, cursor = 0, False, self.position
        while True:
            while found := _JSON_STRUCTURE.search(self.text, cursor):
                char, cursor = found[0], found.end()
                if char == "\\":
                    cursor += 1
                    continue
                if char == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if char in "{[" else -1
                if depth == 0 and not quoted:
                    self._pass(cursor, sink)
                    return
            cursor = max(cursor, len(self.text))
            self._pass(len(self.text), sink)
            if self.ended:
                return
            yield

    def _pass(self, end: int, sink: Sink) -> None:
        if end > self.position:
            piece, self.position = self.text[self.position : end], end
            sink(piece)
