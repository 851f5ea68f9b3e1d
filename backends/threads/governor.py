"""Gives each step its threads, and applies the policy from a thread that watches the steps as they run."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Final

from backends.threads.fast_cores import FastCoreTrial, count_fast_cores, step_kind
from backends.threads.meter import COMPUTE_THREAD, Meter, allowed_cpus, name_this_thread
from backends.threads.openmp import NO_LIMIT, OpenMp
from backends.threads.policy import GROW_AFTER_S, ThreadPolicy

# The longest that contended threads spin. Each sample takes a core from a step for a moment.
SAMPLE_S: Final = 0.04


class _Caller(threading.local):
    is_known = False
    # What its long step asked for. Zero outside one.
    wanted = 0


class Governor:
    """Any thread may run steps, one at a time each. It does nothing until one asks for several threads."""

    def __init__(self) -> None:
        # The threads of all steps that were running when the latest one began.
        self.in_use = 0
        self._cpus = allowed_cpus()
        self._policy = ThreadPolicy(len(self._cpus))
        self._meter = Meter()
        self._lock = threading.Lock()
        self._caller = _Caller()
        # The threads of each running step, by its caller.
        self._teams: dict[int, int] = {}
        # `Sample.threads` of the sample to come.
        self._peak = 0
        # How long at least one step has run, from the last sample to `_counted_at`.
        self._stepped_s = self._counted_at = 0.0
        self._has_steps = threading.Event()
        self._openmp: OpenMp | None = None
        self._fast_cores = 0
        self._trials: defaultdict[Hashable, FastCoreTrial] = defaultdict(FastCoreTrial)

    @property
    def has_shed(self) -> bool:
        return self._policy.count < self._policy.ceiling

    @contextmanager
    def step(
        self, wanted: int, model: Hashable = None, tokens: int = 0, *, exact: bool = False
    ) -> Iterator[int]:
        """Gives the number of threads to compute with, at most `wanted`.

        Steps that name their `model` and `tokens` are timed, to see whether slow cores help them.
        An `exact` step gets all of its threads, and under contention they only stop spinning.
        """
        threads = self._take(wanted, exact)
        try:
            if tokens and not exact and 0 < self._fast_cores < threads:
                trial = self._trials[step_kind(model, tokens)]
                only_fast, started = trial.uses_only_fast(), time.perf_counter()
                yield self._take(self._fast_cores) if only_fast else threads
                trial.observe(only_fast, (time.perf_counter() - started) / tokens)
            else:
                yield threads
        finally:
            with self._lock:
                self._count_time()
                del self._teams[threading.get_ident()]

    @contextmanager
    def long_step(self, wanted: int) -> Iterator[int]:
        """For a call that computes many graphs with one thread count, which is what this gives.

        OpenMP then holds each graph to the threads that were free at the last call of `adapt`.
        """
        with self.step(wanted) as threads:
            if wanted == 1 or not (self._openmp and self._openmp.libraries):
                yield threads
                return
            self._caller.wanted = wanted
            self._openmp.limit(threads)
            try:
                yield wanted
            finally:
                self._caller.wanted = 0
                self._openmp.limit(NO_LIMIT)

    def adapt(self) -> None:
        """Call it between two graphs of a long step, on that step's thread. Elsewhere it does nothing."""
        if self._caller.wanted and self._openmp:
            self._openmp.limit(self._take(self._caller.wanted))

    def _take(self, wanted: int, exact: bool = False) -> int:
        caller = threading.get_ident()
        with self._lock:
            if wanted > 1 and not self._caller.is_known:
                self._add_caller()
            if wanted > self._policy.ceiling:
                self._policy.allow(wanted)
            self._count_time()
            self._teams[caller] = 0
            others = sum(self._teams.values())
            threads = wanted if exact else max(1, min(wanted, self._policy.count - others))
            self._teams[caller] = threads
            self.in_use = others + threads
            self._peak = max(self._peak, self._threads_at_barriers())
        if not self._has_steps.is_set():
            self._has_steps.set()
        return threads

    def _count_time(self) -> None:
        now = time.perf_counter()
        if self._teams:
            self._stepped_s += now - self._counted_at
        self._counted_at = now

    def _threads_at_barriers(self) -> int:
        """Steps of one thread wait for nobody, so any number of them counts as one."""
        return sum(team for team in self._teams.values() if team > 1) or min(1, len(self._teams))

    def _add_caller(self) -> None:
        self._caller.is_known = True
        name_this_thread(COMPUTE_THREAD)
        self._meter.ignored = set()
        if not self._openmp:
            self._openmp, self._fast_cores = OpenMp(), count_fast_cores(self._cpus)
            threading.Thread(target=self._watch, args=(self._openmp,), name="governor", daemon=True).start()

    def _watch(self, openmp: OpenMp) -> None:
        name_this_thread("governor")
        policy, meter = self._policy, self._meter
        meter.sample(0)
        while True:
            threads = 0
            if was_busy := self._has_steps.is_set() or not policy.spins:
                time.sleep(SAMPLE_S)
            else:
                # Cores that come free between two requests are taken back before the second.
                self._has_steps.wait(None if policy.is_settled else GROW_AFTER_S)
            with self._lock:
                self._count_time()
                stepped_s, self._stepped_s = self._stepped_s, 0.0
                if was_busy:
                    threads, self._peak = self._peak, self._threads_at_barriers()
                    if not threads:
                        self._has_steps.clear()
            sample, was_spinning = meter.sample(threads, stepped_s), policy.spins
            with self._lock:
                policy.observe(sample)
            if was_spinning and not policy.spins:
                openmp.stop_spinning(len(self._cpus))
            elif policy.spins and not was_spinning:
                openmp.resume_spinning()
            meter.watch_idle_cores(not policy.is_settled)


# One for the process, as the cores and OpenMP's spinning are.
governor: Final = Governor()
