"""Thousands of streaming clients in one thread. They only collect bytes until the last has ended."""

import asyncio
import json
import resource
import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Final

import uvloop

BACKEND: Final = f"mock:{Path(__file__).with_name('mock_backend.py')}:MockBackend"


@dataclass(frozen=True)
class Heard:
    is_whole: bool
    chunks: int
    sent_at: float
    opened_at: float
    ended_at: float


class _Listener(asyncio.Protocol):
    def __init__(self) -> None:
        self.received = bytearray()
        self.sent_at = self.opened_at = time.monotonic()
        self.ended_at: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        if not self.received:
            self.opened_at = time.monotonic()
        self.received += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended_at.set_result(time.monotonic())

    def heard(self, tokens: int) -> Heard:
        lines = self.received.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
        text = "".join(delta.get("content") or "" for delta in deltas)
        is_whole = b"data: [DONE]" in lines and text.split() == [str(number) for number in range(tokens)]
        return Heard(is_whole, len(events), self.sent_at, self.opened_at, self.ended_at.result())


def listen(port: int, models: list[str], tokens: int) -> list[Heard]:
    """Open one stream for each entry of `models`, all at once, and check every token of each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, len(models) + 1024), hard))

    async def stream(model: str) -> _Listener:
        chat = [{"role": "user", "content": "Count."}]
        body = json.dumps({"model": model, "messages": chat, "max_tokens": tokens, "stream": True})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
        link, listener = await asyncio.get_running_loop().create_connection(_Listener, "127.0.0.1", port)
        link.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await listener.ended_at
        return listener

    async def together() -> list[_Listener]:
        return await asyncio.gather(*map(stream, models))

    return [listener.heard(tokens) for listener in uvloop.run(together())]


def most_open_at_once(streams: list[Heard]) -> int:
    changes = sorted([*((each.opened_at, 1) for each in streams), *((each.ended_at, -1) for each in streams)])
    return max(accumulate(change for _, change in changes))
