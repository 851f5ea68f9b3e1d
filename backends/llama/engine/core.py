"""The engine's loop, on the one thread that owns the llama.cpp context.

Each step of continuous batching schedules a batch, runs it, and updates the sequences from its output.
"""

import logging
import sys
import threading
import time
from collections import deque
from dataclasses import asdict

from backends.llama.cache.prefix_cache import PrefixCache
from backends.llama.costs import StepCosts
from backends.llama.engine.counters import Counters
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.engine.model_runner import ModelRunner
from backends.llama.engine.scheduler import Scheduler, SchedulerConfig
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculator import Speculator
from backends.protocol import worker_pb2 as pb

# Background work starts only after this much idle time, since a client's next request often comes sooner.
IDLE_DELAY_S = 0.02
# How often the engine checks the deadline of a read from the disk cache.
READ_POLL_S = 0.1
# A step drops the GIL several times, and waits this long each time while another thread renders a prompt.
SWITCH_INTERVAL_S = 0.0005

log = logging.getLogger(__name__)


class Engine:
    """Owns the scheduler, the prefix cache and the counters.

    Its public methods are for other threads, and only `close` blocks.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        runner: ModelRunner,
        cache: PrefixCache,
        costs: StepCosts,
        speculator: Speculator | None,
        long_prefill: LongPrefill | None,
    ) -> None:
        self._runner = runner
        self._cache = cache
        self.needs_checkpoints = cache.reuse and cache.pool.needs_checkpoints
        self._counters = Counters()
        self._scheduler = Scheduler(config, cache, costs, self._counters, speculator, long_prefill)
        self._arrivals: deque[list[Sequence]] = deque()
        # Set when a request arrives or is cancelled, a client reads again, or a read from the disk ends.
        self._wakeup = threading.Event()
        cache.on_read = self._wakeup.set
        if long_prefill:
            long_prefill.should_abort = self._wakeup.is_set
        self._is_closing = False
        self._is_busy = False
        self._steps = 0
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue the sequences of one request."""
        sequences[0].job.call.on_change = self._wakeup.set
        self._arrivals.append(sequences)
        self._wakeup.set()

    def status(self) -> pb.Status:
        return pb.Status(
            steps=self._steps + self._runner.beats,
            busy=self._is_busy,
            kv_used=self._cache.pool.used,
            counters=asdict(self._counters),
        )

    def close(self) -> None:
        """Stop, and save the prefix cache. The gateway kills a worker that takes too long over it."""
        self._is_closing = True
        self._wakeup.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closing:
            try:
                # A step clears the wake-up, which may have been the one from `close`.
                if not self._step() and not self._is_closing:
                    self._idle()
            except Exception as error:
                self._fail_all(error)
        for sequence in list(self._scheduler.running):
            self._scheduler.free(sequence)
        self._cache.close()

    def _step(self) -> bool:
        """Returns false when no sequence can move."""
        started, scheduler, counters = time.perf_counter(), self._scheduler, self._counters
        self._is_busy = True
        self._take_arrivals()
        batch = scheduler.schedule()
        counters.schedule_s += time.perf_counter() - started
        if batch and scheduler.allocate(batch):
            scheduler.update_from_output(batch, self._runner.execute(batch))
        counters.step_s += time.perf_counter() - started
        # A pass with no batch counts too: a grammar may force whole replies, one after another.
        self._steps += 1
        if not batch:
            return False
        if self._cache.has_unsaved:
            self._cache.save_if_overdue()
        return True

    def _take_arrivals(self) -> None:
        if self._wakeup.is_set():
            self._wakeup.clear()
        while self._arrivals:
            for sequence in self._arrivals.popleft():
                if sequence.is_done:
                    # Its grammar forced the whole reply, so the model has nothing to compute.
                    sequence.flush()
                else:
                    self._scheduler.waiting.append(sequence)

    def _idle(self) -> None:
        """Save finished sequences and prefill next turns, then sleep until there is work."""
        cache = self._cache
        cache.streams_are_live = False
        if self._scheduler.awaits_disk:
            self._wakeup.wait(READ_POLL_S)
            return
        if not self._wakeup.wait(IDLE_DELAY_S):
            while cache.has_unsaved and not self._wakeup.is_set():
                cache.save_next()
                self._steps += 1
            while not self._wakeup.is_set() and self._prefill_next_turns():
                self._steps += 1
        self._is_busy = False
        if cache.host_cache:
            cache.host_cache.engine_is_idle.set()
        self._wakeup.wait()
        if cache.host_cache:
            cache.host_cache.engine_is_idle.clear()

    def _prefill_next_turns(self) -> bool:
        if not (slots := self._scheduler.schedule_next_turns()):
            return False
        if not self._runner.prefill_next_turns(slots):
            self._counters.interrupted += 1
            return False
        self._scheduler.update_next_turns(slots)
        return True

    def _fail_all(self, error: Exception) -> None:
        """After a bug in the loop, end every request with an error, so that none waits for ever."""
        log.error("The engine failed", exc_info=error)
        scheduler = self._scheduler
        for sequence in (*scheduler.running, *scheduler.waiting):
            sequence.job.fail(error)
        scheduler.waiting.clear()
        self._runner.reset()
        for sequence in list(scheduler.running):
            scheduler.free(sequence, keep=False)
