"""JSON with arrays that are too long to build or write at once, such as logprobs and vectors."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, Final, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.event_loop import paced

BLOCK_BYTES: Final = 256 * 1024

T = TypeVar("T")


def one_line(value: object, fallback: Callable[[Any], Any] | None = None) -> bytes:
    line = to_json(value, fallback=fallback) if fallback else to_json(value)
    if line.isascii():
        return line
    # httpx, and so the Ollama client, also splits lines at these three characters.
    line = line.replace(b"\xc2\x85", rb"\u0085")
    return line.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")


class LongArray:
    """Its items are made while it is sent. `to_json` refuses it, so only a `LongJson` can hold one."""

    def __init__(self, items: Sequence[Any], convert: Callable[[Any], object], batch: int) -> None:
        # A stream's list may grow meanwhile.
        self._items, self._count, self._convert, self._batch = items, len(items), convert, batch

    def pieces(self) -> Iterator[bytes]:
        for at in range(0, self._count, self._batch):
            batch = self._items[at : min(at + self._batch, self._count)]
            yield (b"," if at else b"[") + one_line(list(map(self._convert, batch)))[1:-1]
        yield b"]"


def json_array(items: Sequence[T], convert: Callable[[T], object], batch: int) -> list[object] | LongArray:
    """`batch` is how many items may be converted at once. Up to that many make a plain list."""
    return LongArray(items, convert, batch) if len(items) > batch else list(map(convert, items))


class LongJson:
    """Text that is written a little at a time."""

    def __init__(self, parts: Iterable[bytes | LongArray]) -> None:
        self.parts = list(parts)

    @classmethod
    def of(cls, value: object, before: bytes = b"", after: bytes = b"") -> "LongJson":
        arrays: list[LongArray] = []
        # No text in the value can be mistaken for this.
        mark = secrets.token_hex(16)

        def set_aside(array: object) -> str:
            if not isinstance(array, LongArray):
                raise TypeError(f"{type(array).__name__} is not JSON")
            arrays.append(array)
            return mark

        first, *texts = one_line(value, set_aside).split(to_json(mark))
        rest: Iterable[tuple[bytes | LongArray, ...]] = zip(arrays, texts, strict=True)
        return cls([before, first, *(part for pair in rest for part in pair), after])

    async def blocks(self) -> AsyncIterator[bytes]:
        pieces = (
            each for part in self.parts for each in ([part] if isinstance(part, bytes) else part.pieces())
        )
        block = bytearray()
        async for piece in paced(pieces):
            block += piece
            if len(block) >= BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    async def send(self, send: Send, more: bool) -> None:
        async for block in self.blocks():
            await send({"type": "http.response.body", "body": block, "more_body": True})
        if not more:
            await send({"type": "http.response.body", "body": b""})


Chunk = bytes | LongJson


def joined(chunks: Iterable[Chunk]) -> Chunk:
    parts = [part for chunk in chunks for part in ([chunk] if isinstance(chunk, bytes) else chunk.parts)]
    texts = [part for part in parts if isinstance(part, bytes)]
    return b"".join(texts) if len(texts) == len(parts) else LongJson(parts)


class LongJsonResponse(Response):
    media_type = "application/json"

    def __init__(self, content: LongJson) -> None:
        self.status_code, self._content = 200, content
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await self._content.send(send, more=False)
