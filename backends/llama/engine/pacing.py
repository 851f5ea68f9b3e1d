"""When streams send their text. Each message takes CPU from the engine, in the worker and the gateway."""

import time

# A lone stream sends this often. Each further stream adds to the wait, up to the ceiling.
HOLD_S, HOLD_PER_STREAM_S, MAX_HOLD_S = 0.05, 0.02, 0.2
# The start of a lone reply goes out token by token.
EAGER_TOKENS = 6


class Pacer:
    """All streams send after the same step, so that the threads which carry the text wake once."""

    def __init__(self) -> None:
        self._due_at = 0.0

    def is_due(self, streams: int, generated_tokens: int) -> bool:
        now = time.monotonic()
        if now < self._due_at and not (streams == 1 and generated_tokens <= EAGER_TOKENS):
            return False
        self._due_at = now + min(MAX_HOLD_S, HOLD_S + HOLD_PER_STREAM_S * (streams - 1))
        return True
