"""Prefills a prompt in large chunks while it has the engine to itself.

Large batches are the cheapest way to prefill on a CPU, but no request should wait for one. So such a step is
aborted as soon as other work arrives.
"""

import time
from collections.abc import Callable

from backends.llama.engine.planner import TILE
from backends.llama.native.context import Context
from backends.threads.governor import governor

# The most work that one interruption can waste.
MAX_STEP_S = 4.0
# A step keeps its threads to its end, so on a busy machine it must end soon after cores come free.
MAX_SHED_STEP_S = 0.5
# After an interruption, steps stay short for this many times the time lost. That bounds the waste.
BACKOFF_FACTOR = 10


class LongPrefill:
    def __init__(self, context: Context) -> None:
        # The engine sets this. It is called between the operations of a step.
        self.should_abort: Callable[[], bool] = lambda: False
        # This rises throughout a long step, so that the stall watchdog sees progress.
        self.beats = 0
        self._context = context
        self._allowed_at = 0.0

    def size(self, pending: int, max_tokens: int, seconds: Callable[[int], float]) -> int:
        """Return the number of tokens for a long step, or zero while steps must stay short."""
        if time.monotonic() < self._allowed_at:
            return 0
        max_s = MAX_SHED_STEP_S if governor.has_shed else MAX_STEP_S
        while max_tokens > TILE and seconds(max_tokens) > max_s:
            max_tokens //= 2
        # The remainder goes first: attention wastes work on a partial chunk, and least at the start.
        return pending % max_tokens or max_tokens

    def decode(self) -> bool:
        """Compute the context's batch. If it is interrupted, nothing is kept and the result is false."""
        started = time.monotonic()
        if self._context.decode_unless(self._beat):
            return True
        now = time.monotonic()
        self._allowed_at = now + BACKOFF_FACTOR * (now - started)
        return False

    def _beat(self) -> bool:
        self.beats += 1
        return self.should_abort()
