"""Progress for the stall watchdog from work that takes no engine step, such as tokenizing or refusing."""

import weakref
from collections.abc import Iterable

from backends.call import Call


class CallProgress:
    """Only the oldest open call counts, so that a stream of quick calls cannot hide one that hangs."""

    def __init__(self) -> None:
        self.ended = 0
        self._steps = 0
        self._seen: tuple[weakref.ref[Call] | None, int] = (None, 0)

    def steps(self, oldest_first: Iterable[Call], engine_is_busy: bool) -> int:
        """A count that only rises. A busy engine has to show steps of its own, since its calls may leave."""
        oldest = next((call for call in oldest_first if not call.congested), None)
        seen = (weakref.ref(oldest), oldest.beats) if oldest else (None, self.ended)
        if seen != self._seen and not engine_is_busy:
            self._steps += 1
        self._seen = seen
        return self._steps
