"""Decides how many compute threads a step may use, and whether they may spin. It has no clock and no I/O.

ggml's threads meet at a barrier after each operation, and spin while they wait. Once two of them share a
core, each spins away a time slice at every barrier, and a step takes hundreds of times as long.
"""

import math
from dataclasses import dataclass
from typing import Final

# Contention: on average this many compute threads are waiting for a core.
CONTENDED: Final = 0.3
# It must last this long to cost a thread, since the gateway's own bursts are shorter.
SHED_AFTER_S: Final = 0.11
# Cores must be free for this long to be taken back.
GROW_AFTER_S: Final = 0.11
# How much of a core others may use before a thread gives it up, and before one takes it back.
SHED_SHARE: Final = 0.4
GROW_SHARE: Final = 0.25
# Work of a low priority makes a core look taken, and yet gives way. So one more thread is tried now and then.
PROBE_S: Final = 0.5
MIN_BACKOFF_S, MAX_BACKOFF_S = 2.0, 4.0


@dataclass(frozen=True, slots=True)
class Sample:
    """Means over a short time."""

    seconds: float
    # The most threads that computed together. Zero if no step ran.
    threads: int
    # Compute threads that were ready to run and had no core.
    waiting: float
    # Cores that were idle or ran a compute thread. It is measured only while the policy is not settled.
    free: float
    # The share of the time in which no step ran.
    between_steps: float = 0.0

    @property
    def is_contended(self) -> bool:
        """Threads spin on after a step, and the reply and the next request then take a core from one."""
        return self.waiting - self.between_steps >= CONTENDED


class ThreadPolicy:
    def __init__(self, cores: int) -> None:
        self.count = self.ceiling = 1
        self.spins = True
        self._cores = cores
        # While contention is being confirmed: the threads that met it.
        self._contended = 0
        self._window_s = self._free_core_s = 0.0
        self._probe_left_s = 0.0
        self._backoff_s = PROBE_S
        # Time with steps since the count last changed.
        self._computed_s = 0.0

    @property
    def is_settled(self) -> bool:
        """If so, nothing changes until a step meets contention."""
        return self.spins and self.count == self.ceiling and self._probe_left_s <= 0

    def allow(self, threads: int) -> None:
        """Raise the ceiling to what a step has asked for."""
        ceiling = max(self.ceiling, min(threads, self._cores))
        if self.count == self.ceiling:
            self.count = ceiling
        self.ceiling = ceiling

    def observe(self, sample: Sample) -> None:
        if self._contended:
            self._confirm(sample)
        elif 1 < sample.threads <= self.count and sample.is_contended:
            self._on_contention(sample.threads)
        elif not self.is_settled:
            self._recover(sample)
        # A step that began with more threads keeps them to its end.
        self.spins = not self._contended and sample.threads <= self.count

    def _on_contention(self, threads: int) -> None:
        # With half of the cores or less, a probe holds on, so that another model makes room for it.
        if self._probe_left_s > 0 and 2 * threads > self._cores:
            self._shed(threads - 1)
        else:
            self._contended = threads
            self._window_s = self._free_core_s = 0.0

    def _confirm(self, sample: Sample) -> None:
        if (free := self._mean_free(sample, SHED_AFTER_S)) is not None:
            if (fitting := math.floor(free + SHED_SHARE)) < self._contended:
                self._shed(fitting)
            self._contended = 0

    def _recover(self, sample: Sample) -> None:
        if self._probe_left_s > 0:
            self._probe_left_s -= sample.seconds
            if self._probe_left_s <= 0:
                self._backoff_s = PROBE_S
            return
        self._computed_s += sample.seconds if sample.threads else 0
        free = self._mean_free(sample, GROW_AFTER_S) or 0
        if (spare := min(math.floor(free + GROW_SHARE), self.ceiling) - self.count) > 0:
            # Half at a time, since another model may have seen the same cores.
            self._set(self.count + math.ceil(spare / 2))
            self._backoff_s = PROBE_S
        elif self.count < self.ceiling and self._computed_s >= self._backoff_s:
            self._set(self.count + 1)
            self._probe_left_s = PROBE_S

    def _mean_free(self, sample: Sample, over_s: float) -> float | None:
        """None until the samples add up to `over_s`."""
        self._window_s += sample.seconds
        self._free_core_s += sample.free * sample.seconds
        if self._window_s < over_s:
            return None
        free = self._free_core_s / self._window_s
        self._window_s = self._free_core_s = 0.0
        return free

    def _shed(self, count: int) -> None:
        self._set(max(1, count))
        self._backoff_s = min(max(2 * self._backoff_s, MIN_BACKOFF_S), MAX_BACKOFF_S)

    def _set(self, count: int) -> None:
        self.count = count
        self._window_s = self._free_core_s = self._computed_s = self._probe_left_s = 0.0
