"""The time and size that one rendering of a template may take."""

import math
import time
from typing import Final

RENDER_TIMEOUT_S: Final = 5.0
MAX_RENDERED_CHARS: Final = 32 << 20
# A request may need dozens of trial renderings, each of a few short messages.
TRIAL_TIMEOUT_S: Final = 0.5
MAX_TRIAL_CHARS: Final = 1 << 20


class OverBudget(Exception):
    pass


def check_size(size: int) -> None:
    if size > MAX_RENDERED_CHARS:
        raise OverBudget(f"it builds more than {MAX_RENDERED_CHARS} characters")


class Clock:
    """Counts this thread's CPU time, so that a busy machine does not fail a good template."""

    def __init__(self, timeout_s: float = math.inf) -> None:
        self._timeout_s = min(timeout_s, RENDER_TIMEOUT_S)
        self._deadline = time.thread_time() + self._timeout_s
        self._ticks = 0

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 16 == 0 and time.thread_time() > self._deadline:
            raise OverBudget(f"it runs for more than {self._timeout_s:g} s")
