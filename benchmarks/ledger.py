"""Checks a server's usage against what its clients were told.

A request that ends well has a receipt. One that is left or fails has none, so it counts as its line in the
server's log says. That line must lie between the tokens that the client received and those that it asked for.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, Final

TOKENS: Final = ("prompt_tokens", "cached_tokens", "completion_tokens")


@dataclass
class Sent:
    id: str
    key: str
    model: str
    max_tokens: int
    outcome: str = ""
    # Each holds at least one token.
    text_chunks: int = 0
    receipt: dict[str, int] | None = None

    def note(self, event: dict[str, Any]) -> None:
        self.text_chunks += any(choice.get("delta", {}).get("content") for choice in event.get("choices", ()))
        if usage := event.get("usage"):
            counts = usage | {"cached_tokens": event["llamayard"]["cached_tokens"]}
            self.receipt = {name: counts[name] for name in TOKENS}


def reconcile(requests: list[Sent], log: str, usage: list[dict[str, Any]]) -> list[str]:
    """What does not add up. `log` is in JSON."""
    entries = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    # Only the line of a request that counts has this field.
    logged = {entry["request_id"]: entry for entry in entries if "prompt_tokens" in entry}
    expected, mismatches = Counter[tuple[str, str, str]](), []
    for sent in requests:
        used = sent.receipt or logged.get(sent.id)
        if not sent.text_chunks <= (used or {}).get("completion_tokens", 0) <= sent.max_tokens:
            mismatches.append(f"{sent} counts as {used}")
        if used:
            expected[sent.key, sent.model, "requests"] += 1
            expected.update({(sent.key, sent.model, name): used.get(name, 0) for name in TOKENS})
    counted = Counter(
        {(row["key"], row["model"], name): row[name] for row in usage for name in ("requests", *TOKENS)}
    )
    return mismatches + [
        f"{place}: the usage has {counted[place]}, and the requests {expected[place]}"
        for place in sorted(expected.keys() | counted.keys())
        if counted[place] != expected[place]
    ]
