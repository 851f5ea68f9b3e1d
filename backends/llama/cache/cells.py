"""Counts the cells of the KV pool that are in use, each once however many sequences share it.

Equal tokens do not prove shared cells: a restored sequence, or two that compute the same text side by
side, have their own. So the count follows what was copied between slots, and ignores the tokens.
"""

from collections import defaultdict
from collections.abc import Iterable

# A run of cells that one sequence computed. It maps each slot to how many of the run's first cells it holds.
_Run = dict[int, int]


class Cells:
    def __init__(self) -> None:
        self.used = 0
        self._runs: defaultdict[int, list[_Run]] = defaultdict(list)

    def extend(self, slot: int, count: int) -> None:
        runs = self._runs[slot]
        if not runs or runs[-1][slot] < max(runs[-1].values()):
            runs.append({slot: 0})
        runs[-1][slot] += count
        self.used += count

    def share(self, source: int, slot: int) -> None:
        self._runs[slot] = list(self._runs[source])
        for run in self._runs[slot]:
            run[slot] = run[source]

    def truncate(self, slot: int, length: int) -> None:
        kept = []
        for run in self._runs[slot]:
            before, held = max(run.values()), min(run.pop(slot), length)
            if held:
                run[slot] = held
                kept.append(run)
            length -= held
            self.used -= before - max(run.values(), default=0)
        self._runs[slot] = kept

    def held_by(self, slots: Iterable[int]) -> int:
        """The cells that would be in use if only these slots were."""
        sizes: dict[int, int] = {}
        for slot in slots:
            for run in self._runs[slot]:
                sizes[id(run)] = max(sizes.get(id(run), 0), run[slot])
        return sum(sizes.values())
