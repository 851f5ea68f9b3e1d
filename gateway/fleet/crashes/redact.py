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
_STEP_CHARS = 65536
_NOT_TEXT = frozenset({"id", "role", "cache_scope"})
# Quoting and escaping change only what lies between the words.
_BETWEEN_WORDS = re.compile(r"(?:\\+[nrt]|[^\w\n])+")


class RecentRequests:
    """The last few requests that were sent to a worker. Their text is read only after a crash."""

    def __init__(self) -> None:
        self._requests: deque[bytes] = deque()
        self._size = 0

    def add(self, request: pb.Request) -> None:
        self._requests.append(serialized := request.SerializeToString())
        self._size += len(serialized)
        while len(self._requests) > KEPT_REQUESTS or (self._size > KEPT_BYTES and len(self._requests) > 1):
            self._size -= len(self._requests.popleft())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._requests)


def texts_of(requests: Iterable[bytes]) -> Iterator[str]:
    return (text_of(pb.Request.FromString(request)) for request in requests)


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
    # One call for a long text would hold the GIL.
    steps = range(0, len(text), _STEP_CHARS)
    return "".join(_BETWEEN_WORDS.sub("", text[at : at + _STEP_CHARS]) for at in steps).encode()


def _runs(text: bytes) -> Iterator[bytes]:
    return (text[at : at + RUN_BYTES] for at in range(len(text) - RUN_BYTES + 1))
