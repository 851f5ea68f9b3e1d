"""Keeps request text out of crash reports, whatever a backend has printed."""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from google.protobuf.message import Message

from backends.protocol import worker_pb2 as pb

WITHHELD = "(withheld: this line repeats the text of a request)"
KEPT_REQUESTS, KEPT_BYTES = 64, 1024**2
# A match of RUN_BYTES is no coincidence, and neither is a shorter one that is a whole line of a request.
RUN_BYTES, WHOLE_LINE_BYTES = 16, 8
_NOT_TEXT = frozenset({"id", "role", "cache_scope"})
# Quoting and escaping change only what lies between the words.
_BETWEEN_WORDS = re.compile(r"(?:\\+[nrt]|[^\w\n])+")


class RecentRequests:
    """The text of the last few requests that were sent to a worker."""

    def __init__(self) -> None:
        self._texts: deque[str] = deque()
        self._size = 0

    def add(self, request: pb.Request) -> None:
        self._texts.append(text := text_of(request))
        self._size += len(text)
        while len(self._texts) > KEPT_REQUESTS or (self._size > KEPT_BYTES and len(self._texts) > 1):
            self._size -= len(self._texts.popleft())

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)


def text_of(message: Message) -> str:
    """Every string in it, at any depth, each on lines of its own."""
    texts = []
    for field, value in message.ListFields():
        if field.name not in _NOT_TEXT and field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in [value] if isinstance(value, str | Message) else value:
                if isinstance(item, str | Message):
                    texts.append(item if isinstance(item, str) else text_of(item))
    return "\n".join(texts)


def withhold(log: str, texts: Iterable[str]) -> str:
    """The log, with a notice in place of each line that repeats part of a text."""
    lines = [(line, _normalized(line)) for line in log.split("\n")]
    printed = {run for _, normalized in lines for run in _runs(normalized)}
    repeated: set[bytes] = set()
    for text in map(_normalized, set(texts)):
        repeated |= printed.intersection(_runs(text.replace(b"\n", b"")))
        repeated |= {line for line in text.split(b"\n") if WHOLE_LINE_BYTES <= len(line) < RUN_BYTES}
    return "\n".join(
        WITHHELD if any(part in normalized for part in repeated) else line for line, normalized in lines
    )


def _normalized(text: str) -> bytes:
    return _BETWEEN_WORDS.sub("", text).encode()


def _runs(text: bytes) -> Iterator[bytes]:
    return (text[at : at + RUN_BYTES] for at in range(len(text) - RUN_BYTES + 1))
