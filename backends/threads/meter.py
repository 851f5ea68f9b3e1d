"""Measures how long the compute threads run and wait for a core, and how many cores are idle."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from backends.threads.policy import Sample

# OpenMP's threads inherit the name of the thread that starts them, which is how they are found.
COMPUTE_THREAD: Final = "compute"
_TASKS: Final = "/proc/self/task"


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def name_this_thread(name: str) -> None:
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(name)


class Meter:
    """Each sample covers the time since the one before."""

    def __init__(self) -> None:
        self._cpus = allowed_cpus()
        self._has_schedstat = os.path.exists("/proc/self/schedstat")
        # Threads of other names. Replace it with an empty set after renaming one.
        self.ignored: set[str] = set()
        # For each compute thread: its open schedstat, and the nanoseconds that it has run and waited.
        self._threads: dict[str, tuple[int, int, int]] = {}
        self._sampled_at, self._process_s = time.monotonic(), time.process_time()
        self._idle_s: float | None = None

    def sample(self, threads: int, stepped_s: float = 0.0) -> Sample:
        """`stepped_s` is how long steps have run since the last sample."""
        now = time.monotonic()
        seconds, self._sampled_at = max(now - self._sampled_at, 1e-6), now
        if self._has_schedstat:
            ran_s, waited_s = self._read_threads()
        else:
            # Threads that spin use CPU time whenever they have a core, so the rest is time without one.
            before_s, self._process_s = self._process_s, time.process_time()
            ran_s = self._process_s - before_s
            waited_s = max(0, threads * seconds - ran_s)
        idle_s = 0.0
        if (before_idle_s := self._idle_s) is not None:
            self._idle_s = self._read_idle_s()
            idle_s = self._idle_s - before_idle_s
        between_steps = max(0, 1 - stepped_s / seconds)
        return Sample(seconds, threads, waited_s / seconds, (ran_s + idle_s) / seconds, between_steps)

    def watch_idle_cores(self, is_needed: bool) -> None:
        """Reading them is slow on a large machine, so it is done only on demand."""
        if not is_needed:
            self._idle_s = None
        elif self._idle_s is None:
            self._cpus = allowed_cpus()
            self._read_idle_s()
            # The first reading may have taken long, so the next sample starts here.
            self.sample(0)
            self._idle_s = self._read_idle_s()

    def _read_idle_s(self) -> float:
        # Imported late, since it would slow every worker's start.
        import psutil

        # Each figure is rounded to a hundredth of a second, so the total is the more exact.
        if len(self._cpus) == os.cpu_count():
            times = [psutil.cpu_times()]
        else:
            times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        return sum(each.idle + getattr(each, "iowait", 0.0) for each in times)

    def _read_threads(self) -> tuple[float, float]:
        ran_ns = waited_ns = 0
        self._find_threads()
        for task, (file, ran_before, waited_before) in list(self._threads.items()):
            try:
                ran, waited, _ = map(int, os.pread(file, 128, 0).split())
            except OSError:
                os.close(self._threads.pop(task)[0])
                continue
            self._threads[task] = file, ran, waited
            ran_ns += ran - ran_before
            waited_ns += waited - waited_before
        return ran_ns / 1e9, waited_ns / 1e9

    def _find_threads(self) -> None:
        tasks, ignored = set(os.listdir(_TASKS)), self.ignored
        ignored &= tasks
        for task in tasks - ignored - self._threads.keys():
            # The thread may have ended since it was listed.
            with suppress(OSError):
                if Path(_TASKS, task, "comm").read_bytes().strip() == COMPUTE_THREAD.encode():
                    self._threads[task] = os.open(f"{_TASKS}/{task}/schedstat", os.O_RDONLY), 0, 0
                else:
                    ignored.add(task)
