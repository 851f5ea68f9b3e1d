"""The thread that owns the llama.cpp context, and its loop."""

import logging
import sys
import threading
import time
from collections import deque

from backends.llama.engine.model_runner import ModelRunner
from backends.llama.engine.sequence import Sequence
from backends.protocol import worker_pb2 as pb

# Idle work starts after this much quiet: a client's next request often comes sooner.
QUIET_S = 0.02
# How often the deadline of a read from disk is looked at.
READ_POLL_S = 0.1
# A step drops the GIL several times, and waits this long each time while another thread renders a prompt.
SWITCH_INTERVAL_S = 0.0005

log = logging.getLogger(__name__)


class Engine:
    """Its methods are for other threads, and none but `close` waits."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._scheduler = runner.scheduler
        self._prefixes = runner.prefixes
        self._arrivals: deque[list[Sequence]] = deque()
        self._news = threading.Event()
        self._prefixes.on_read = self._news.set
        if runner.long_prefill:
            runner.long_prefill.has_news = self._news.is_set
        self._is_closing = False
        self._is_busy = False
        self._steps = 0
        self._admit_s = self._step_s = 0.0
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        """Take the choices of one request."""
        sequences[0].job.call.on_change = self._news.set
        self._arrivals.append(sequences)
        self._news.set()

    def status(self) -> pb.Status:
        runner = self._runner
        counters = {
            **dict(runner.counters),
            "parked": self._scheduler.preemptions,
            "interrupted": runner.long_prefill.interruptions if runner.long_prefill else 0,
            "decode_s": runner.decode_s,
            "schedule_s": self._admit_s + runner.plan_s,
            "step_s": self._admit_s + self._step_s,
        }
        steps = self._steps + sum(part.beats for part in (runner.vision, runner.long_prefill) if part)
        return pb.Status(steps=steps, busy=self._is_busy, kv_used=self._prefixes.pool.used, counters=counters)

    def close(self) -> None:
        """Save what the pool holds. The gateway kills a worker that takes too long over it."""
        self._is_closing = True
        self._news.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closing:
            try:
                if not self._turn():
                    self._rest()
            except Exception as error:
                self._abandon(error)
        for sequence in list(self._scheduler.running):
            self._scheduler.retire(sequence)
        self._prefixes.close()

    def _turn(self) -> bool:
        started, scheduler = time.perf_counter(), self._scheduler
        self._is_busy = True
        if self._news.is_set():
            self._news.clear()
        while self._arrivals:
            for sequence in self._arrivals.popleft():
                if sequence.is_done:
                    # Its grammar left the model no say.
                    sequence.flush()
                else:
                    scheduler.waiting.append(sequence)
        scheduler.sweep()
        if scheduler.waiting:
            scheduler.admit()
        admitted = time.perf_counter()
        moved = self._runner.step()
        self._admit_s += admitted - started
        self._step_s += time.perf_counter() - admitted
        self._steps += moved
        if moved and self._prefixes.has_unsaved:
            self._prefixes.save_if_overdue()
        return moved

    def _rest(self) -> None:
        prefixes = self._prefixes
        prefixes.streams_are_live = False
        if self._scheduler.awaits_disk:
            self._news.wait(READ_POLL_S)
            self._steps += 1
            return
        if not self._news.wait(QUIET_S):
            while prefixes.has_unsaved and not self._news.is_set():
                prefixes.save_next()
                self._steps += 1
            while not self._news.is_set() and self._runner.prefill_turns():
                self._steps += 1
        self._is_busy = False
        if prefixes.host_cache:
            prefixes.host_cache.quiet.set()
        self._news.wait()
        if prefixes.host_cache:
            prefixes.host_cache.quiet.clear()

    def _abandon(self, error: Exception) -> None:
        """A bug in the loop must end the requests that met it, and not leave them waiting."""
        log.error("The engine failed", exc_info=error)
        scheduler = self._scheduler
        for sequence in (*scheduler.running, *scheduler.waiting):
            sequence.job.fail(error)
        scheduler.waiting.clear()
        self._runner.context.clear_batch()
        for sequence in list(scheduler.running):
            scheduler.retire(sequence, keep=False)
