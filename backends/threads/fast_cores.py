"""On a CPU with fast and slow cores, learns from step times whether the slow ones help.

Some operations are split evenly, so a thread on a slow core holds up the rest. Whether that outweighs its
help depends on the model and on the size of the batch.
"""

import subprocess
import sys
from collections import deque
from collections.abc import Collection, Hashable
from pathlib import Path
from statistics import median
from typing import Final

# The choice rests on this many comparisons of two steps in a row.
COMPARISONS: Final = 5
# After the first comparisons, one step in this many tries the other choice.
TRIAL_EVERY: Final = 64
# A core is slow below this share of the fastest one's capacity.
_SLOW_CAPACITY: Final = 0.6


class FastCoreTrial:
    """Chooses between all threads and one for each fast core, for steps of one kind."""

    def __init__(self) -> None:
        # The time on the fast cores alone, over the time on all.
        self._ratios: deque[float] = deque(maxlen=COMPARISONS)
        self._steps = 0
        self._last: tuple[bool, float] | None = None

    def uses_only_fast(self) -> bool:
        if len(self._ratios) < COMPARISONS:
            return self._steps % 2 == 1
        return (median(self._ratios) < 1) != (self._steps % TRIAL_EVERY == 0)

    def observe(self, only_fast: bool, token_s: float) -> None:
        if self._last and self._last[0] != only_fast:
            before_s = self._last[1]
            self._ratios.append(token_s / before_s if only_fast else before_s / token_s)
        self._last = only_fast, token_s
        self._steps += 1


def step_kind(model: Hashable, tokens: int) -> Hashable:
    """Steps of one kind take about the same time for each token."""
    return model, tokens.bit_length()


def count_fast_cores(cpus: Collection[int], devices: Path = Path("/sys/devices")) -> int:
    """The physical fast cores among `cpus`. Zero if all cores are alike."""
    if sys.platform == "darwin":
        command = ("/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu", "hw.perflevel1.physicalcpu")
        levels = subprocess.run(command, capture_output=True, check=False).stdout.split()
        return int(levels[0]) if len(levels) > 1 else 0
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    # Intel lists its performance cores, and ARM rates each core.
    if listed := _read(devices / "cpu_core/cpus"):
        ranges = [[int(end) for end in part.split("-")] for part in listed.split(",")]
        fast = [cpu for cpu in cpus if any(ends[0] <= cpu <= ends[-1] for ends in ranges)]
    else:
        capacities = {cpu: int(_read(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
        least = _SLOW_CAPACITY * max(capacities.values())
        fast = [cpu for cpu in cpus if capacities[cpu] >= least]
    if len(fast) == len(cpus):
        return 0
    return len({_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
