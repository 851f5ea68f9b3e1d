"""Ends a code completion at a line: one that is indented too little, or one that ends too late."""

import time
from collections.abc import Callable

from backends.protocol import worker_pb2 as pb


class LineLimiter:
    def __init__(self, limits: pb.LineLimits, clock: Callable[[], float] = time.monotonic) -> None:
        self.reached = False
        self._limits, self._clock = limits, clock
        self._started_at: float | None = None
        # The current line's indentation so far. None after it, and on the first line, which the prompt began.
        self._indent: int | None = None

    def feed(self, text: str) -> str:
        """Return the part of `text` that comes before the limit."""
        if self.reached:
            return ""
        now = self._clock()
        if self._started_at is None:
            self._started_at = now
        is_late = 0 < self._limits.max_predict_ms < (now - self._started_at) * 1000
        for index, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._limits.min_indent:
                    self.reached = True
                    return text[:index]
            self._indent = 0 if character == "\n" else None
            if character == "\n" and is_late:
                self.reached = True
                return text[: index + 1]
        return text
