"""A timed, streaming chat client. It is on the standard library, to take little CPU from the servers."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

Message = dict[str, str]


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


@dataclass(frozen=True)
class Timing:
    text: str
    usage: dict[str, Any]
    first_token_ms: float
    total_ms: float
    accepted_draft_tokens: int

    @property
    def tokens(self) -> int:
        return int(self.usage["completion_tokens"])

    @property
    def ms_per_later_token(self) -> float:
        return (self.total_ms - self.first_token_ms) / max(1, self.tokens - 1)


@dataclass(frozen=True)
class Client:
    port: int
    model: str

    def ask(self, messages: list[Message], max_tokens: int, **fields: Any) -> Timing:
        request = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0.8,
            "seed": 1,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        pieces: list[str] = []
        accepted = 0
        usage, first_at, sent_at = None, None, time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800)) as link:
            link.request(
                "POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"}
            )
            response = link.getresponse()
            if response.status != 200:
                raise RuntimeError(f"port {self.port} answered {response.status}: {response.read()!r}")
            for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise RuntimeError(f"port {self.port} broke off: {chunk['error']}")
                usage = chunk.get("usage") or usage
                accepted = _accepted_draft_tokens(chunk) or accepted
                pieces += filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
                if pieces and first_at is None:
                    first_at = time.perf_counter()
        ended_at = time.perf_counter()
        if not usage:
            raise RuntimeError(f"port {self.port} reported no usage")
        first_ms, total_ms = (1000 * (at - sent_at) for at in (first_at or ended_at, ended_at))
        return Timing("".join(pieces), usage, first_ms, total_ms, accepted)

    def ask_at_once(self, chats: list[list[Message]], max_tokens: int) -> tuple[float, int]:
        """The wall time in milliseconds, and the tokens generated in it."""
        wall_ms, replies = self.replies_at_once(chats, max_tokens)
        return wall_ms, sum(reply.tokens for reply in replies)

    def replies_at_once(
        self, chats: list[list[Message]], max_tokens: int, **fields: Any
    ) -> tuple[float, list[Timing]]:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(chats)) as threads:
            replies = list(threads.map(lambda chat: self.ask(chat, max_tokens, **fields), chats))
        return 1000 * (time.perf_counter() - started), replies


def _accepted_draft_tokens(chunk: dict[str, Any]) -> int:
    """From llamayard's receipt, or llama-server's timings."""
    ours, theirs = chunk.get("llamayard", {}), chunk.get("timings", {})
    return int(ours.get("accepted_draft_tokens") or theirs.get("draft_n_accepted") or 0)
