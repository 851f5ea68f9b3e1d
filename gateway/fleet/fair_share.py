"""Which key's request gets the next free slot of a model. It is a virtual token counter for each key."""

from collections.abc import Sequence


class FairShare:
    """Keys take turns by tokens served, and a key that was idle goes first.

    An idle key goes first only once between two turns of the busy keys, so it cannot starve them.
    """

    def __init__(self) -> None:
        # Only for keys that have had a turn since they were last idle.
        self._served: dict[str, int] = {}
        # The counter of the key that had the last turn. Lifting the others to it keeps them from saving up.
        self._floor = 0
        self._went_first: set[str] = set()

    def choose(self, waiting: Sequence[str]) -> str:
        """Give a turn to one of these keys, which are in the order of their oldest requests."""
        busy = [key for key in waiting if key in self._served]
        due = [key for key in waiting if key not in self._served and key not in self._went_first]
        if due or not busy:
            chosen = (due or waiting)[0]
            self._went_first.add(chosen)
        else:
            chosen = min(busy, key=self._counter)
            self._floor = self._counter(chosen)
            self._went_first.clear()
        # The turn itself counts, so that requests without tokens take turns too.
        self._served[chosen] = self._counter(chosen) + 1
        return chosen

    def charge(self, key: str, tokens: int) -> None:
        if key in self._served:
            self._served[key] += tokens

    def forget(self, key: str) -> None:
        """Call this when the key has no request left, running or waiting."""
        self._served.pop(key, None)
        if not self._served:
            self._went_first.clear()

    def _counter(self, key: str) -> int:
        return max(self._served.get(key, 0), self._floor)
