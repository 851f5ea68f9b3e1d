"""Long steps for a prompt that has the engine to itself, given up the moment that other work arrives.

Large batches are the cheapest way to read a prompt on a CPU, but nobody should wait for one.
"""

import time
from collections.abc import Callable

from backends.llama.engine.planner import TILE
from backends.llama.native.context import Context

# The most work that one interruption can waste.
MAX_STEP_S = 4.0
# After an interruption, steps stay short for this many times the time lost. That bounds the waste.
REST_FACTOR = 10


class LongPrefill:
    def __init__(self, context: Context) -> None:
        # The engine sets this. It is called between the operations of a step.
        self.should_abort: Callable[[], bool] = lambda: False
        # Rises all through a long step, for the stall watchdog.
        self.beats = 0
        self._context = context
        self._allowed_at = 0.0

    def size(self, pending: int, ceiling: int, seconds: Callable[[int], float]) -> int:
        """The tokens for a long step, or zero while steps must stay short."""
        if time.monotonic() < self._allowed_at:
            return 0
        while ceiling > TILE and seconds(ceiling) > MAX_STEP_S:
            ceiling //= 2
        # The odd part goes first: attention wastes work on it, and there is least to attend to now.
        return pending % ceiling or ceiling

    def decode(self) -> bool:
        """Compute the context's batch. False, with nothing kept, if it was interrupted."""
        started = time.monotonic()
        if self._context.decode_unless(self._beat):
            return True
        now = time.monotonic()
        self._allowed_at = now + REST_FACTOR * (now - started)
        return False

    def _beat(self) -> bool:
        self.beats += 1
        return self.should_abort()
