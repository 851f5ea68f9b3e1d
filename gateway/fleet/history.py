"""The last hour of the server's work. It has no timer: only requests write to it."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

KEPT_S: Final = 3600
BUCKET_S: Final = 5
POINTS: Final = 60
# One more point's worth than is shown, since the oldest point is whole and the newest is not.
_MAX_BUCKETS: Final = (KEPT_S + KEPT_S // POINTS) // BUCKET_S
# Over a shorter time, a rate would only measure how the tokens were packed into messages.
_MIN_DECODE_S: Final = 0.01
# Running requests report every second, so older spans are seldom overlapped.
_MAX_SPANS: Final = 256


@dataclass(slots=True)
class _Bucket:
    requests: int = 0
    decoded_tokens: int = 0
    decode_s: float = 0.0
    first_tokens: int = 0
    first_token_ms: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    queued: int = 0


class History:
    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self._now = now
        self._buckets: dict[int, _Bucket] = {}
        # The latest times in which any request was decoding. They do not overlap.
        self._spans: deque[tuple[float, float]] = deque(maxlen=_MAX_SPANS)

    def add_decode(self, tokens: int, start: float, end: float) -> None:
        """Time that requests share is counted once. The times are on a monotonic clock, and `end` is now."""
        counted_s = 0.0
        while self._spans and self._spans[-1][1] > start:
            earlier_start, earlier_end = self._spans.pop()
            counted_s += earlier_end - earlier_start
            start = min(start, earlier_start)
        self._spans.append((start, end))
        bucket = self._current()
        bucket.decoded_tokens += tokens
        bucket.decode_s += end - start - counted_s

    def add_request(self, record: Mapping[str, Any]) -> None:
        bucket = self._current()
        bucket.requests += 1
        if record["job"] == "generate" and record["first_token_ms"] is not None:
            bucket.first_tokens += 1
            bucket.first_token_ms += record["first_token_ms"]
            bucket.prompt_tokens += record["prompt_tokens"]
            bucket.cached_tokens += record["cached_tokens"]

    def note_queue(self, length: int) -> None:
        if length:
            bucket = self._current()
            bucket.queued = max(bucket.queued, length)

    def describe(self, last_s: float = KEPT_S) -> dict[str, Any]:
        """POINTS equal steps that cover about `last_s`, oldest first, and the figures of all of them."""
        width = max(1, math.ceil(min(last_s, KEPT_S) / POINTS / BUCKET_S))
        first = (int(self._now() // BUCKET_S) // width - POINTS + 1) * width
        steps = {
            start * BUCKET_S: [self._buckets[n] for n in range(start, start + width) if n in self._buckets]
            for start in range(first, first + POINTS * width, width)
        }
        return {
            "step_s": width * BUCKET_S,
            "points": [{"at": at, **_figures(buckets)} for at, buckets in steps.items()],
            "overall": _figures([bucket for buckets in steps.values() for bucket in buckets]),
        }

    def _current(self) -> _Bucket:
        number = int(self._now() // BUCKET_S)
        if number not in self._buckets:
            self._buckets[number] = _Bucket()
            if len(self._buckets) > _MAX_BUCKETS:
                del self._buckets[next(iter(self._buckets))]
        return self._buckets[number]


def _figures(buckets: list[_Bucket]) -> dict[str, float | None]:
    """A figure that nothing was measured for is None."""

    def ratio(part: str, whole: str, least: float = 1) -> float | None:
        total = sum(getattr(bucket, whole) for bucket in buckets)
        return round(sum(getattr(bucket, part) for bucket in buckets) / total, 3) if total >= least else None

    return {
        "requests": sum(bucket.requests for bucket in buckets),
        "tokens_per_s": ratio("decoded_tokens", "decode_s", _MIN_DECODE_S),
        "first_token_ms": ratio("first_token_ms", "first_tokens"),
        "cached_share": ratio("cached_tokens", "prompt_tokens"),
        "queued": max((bucket.queued for bucket in buckets), default=0),
    }
