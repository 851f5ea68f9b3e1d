"""Takes embedding and rerank requests, and lets the inputs of all of them share each step."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from queue import SimpleQueue
from typing import Final

import numpy as np

from backends.call import Call
from backends.errors import WorkerError
from backends.llama.encoder.inputs import InputBuilder, Row
from backends.llama.encoder.packing import pack
from backends.llama.encoder.runner import EncoderRunner
from backends.llama.encoder.tensors import Floats
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.prompt import budget
from backends.protocol import worker_pb2 as pb

# With two, one huge request does not hold up the small ones.
_TOKENIZING_THREADS: Final = 2
# A request up to this size is tokenized by the caller, in less time than waking a thread takes.
_INLINE_BYTES: Final = 512
# Each message costs both processes CPU, so results wait until there is this much to send.
_EVENT_VALUES: Final = 1 << 16
# A shorter step leaves a lane free for the next request, unless this many in a row have come alone.
_WIDE_STEP_TOKENS: Final = 64
_LONE_REQUESTS: Final = 4


class _Job:
    def __init__(self, call: Call, rows: deque[Row], arrived_at: float) -> None:
        self.call, self.rows, self.arrived_at = call, rows, arrived_at
        self.count = len(rows)
        self.tokens = self.waiting_tokens = sum(len(row.tokens) for row in rows)
        self.started_at = 0.0
        self.sent = 0
        self.results: dict[int, Floats] = {}

    @property
    def over(self) -> bool:
        return self.call.cancelled or self.call.ended

    def take(self) -> Row:
        self.started_at = self.started_at or time.monotonic()
        self.call.phase = "prefill"
        self.waiting_tokens -= len(self.rows[0].tokens)
        return self.rows.popleft()


@dataclass
class _Step:
    threads: int
    rows: list[Row] = field(default_factory=list)
    # Each row's job, and its place in that job.
    owners: list[tuple[_Job, int]] = field(default_factory=list)


@dataclass
class _Lane:
    runner: EncoderRunner
    is_idle: bool = True
    # None ends its thread.
    steps: SimpleQueue[_Step | None] = field(default_factory=SimpleQueue)


class Encoder:
    """A small model on a CPU gets two lanes, each a context with half of the threads.

    Its matrices are too small to share out well, and one busy core would hold up all the others.
    """

    def __init__(self, model: Model, spec: pb.ModelSpec, vocabulary: LlamaVocabulary) -> None:
        self._runner = runner = EncoderRunner(model, spec)
        self.context, self.context_size, self.batch = runner.context, runner.context_size, runner.batch
        self.warnings = runner.warnings
        self.abilities = {"rerank" if runner.ranks else "embeddings"}
        self._name = spec.name
        self._input_builder = InputBuilder(model, vocabulary, spec.name, runner.context_size)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "tokenize")
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._steps = self._inputs = self._lone_requests = 0
        self._closed = False
        self._lanes = [_Lane(runner)]
        if runner.is_light and runner.threads > 1:
            self._lanes.append(_Lane(EncoderRunner(model, spec)))
            self.context.log += self._lanes[1].runner.context.log
        self._free_threads = runner.threads
        self._lane_threads = runner.threads // len(self._lanes)
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name="encoder", daemon=True)
            for lane in self._lanes
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Call) -> None:
        if call.request.ByteSize() <= _INLINE_BYTES:
            self._admit(call, time.monotonic())
        else:
            self._tokenizing.submit(self._admit, call, time.monotonic())

    def status(self) -> pb.Status:
        counters = {"encoder_steps": self._steps, "encoder_inputs": self._inputs}
        steps = self._steps + self._runner.heartbeat.beats
        return pb.Status(steps=steps, busy=bool(self._jobs), counters=counters)

    def close(self) -> None:
        """Stop after the step in progress."""
        self._tokenizing.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for lane in self._lanes:
            lane.steps.put(None)
        for thread in self._threads:
            thread.join()

    def _admit(self, call: Call, arrived_at: float) -> None:
        with budget.preparing(call, self.context_size):
            rows: deque[Row] = deque()
            for row in self._read(call.request):
                rows.append(row)
                # Each input has its own time, as computing it takes far longer than tokenizing it.
                budget.renew()
            self._accept(call, rows, arrived_at)

    def _accept(self, call: Call, rows: deque[Row], arrived_at: float) -> None:
        job, trimmed = _Job(call, rows, arrived_at), sum(row.trimmed for row in rows)
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=job.tokens, trimmed_tokens=trimmed)))
        if not rows:
            call.send(pb.Event(finished=pb.Finished()))
            return
        with self._lock:
            self._lone_requests = self._lone_requests + 1 if all(other.over for other in self._jobs) else 0
            self._jobs.append(job)
            self._schedule()

    def _read(self, request: pb.Request) -> Iterator[Row]:
        wanted = "rerank" if request.HasField("rerank") else "embeddings"
        if wanted not in self.abilities:
            cause = f"{self._name!r} does not support {wanted}; it can do: {', '.join(self.abilities)}"
            raise WorkerError("unsupported_operation", cause, f"Name a model that supports {wanted}", "model")
        if self._runner.ranks:
            return self._input_builder.pairs(request.rerank)
        if (asked := request.embed.dimensions) > (width := self._runner.width):
            cause = f"dimensions is {asked}, but {self._name!r} has {width}"
            raise WorkerError("invalid_request", cause, f"Ask for at most {width}", "dimensions")
        return self._input_builder.texts(request.embed)

    def _serve(self, lane: _Lane) -> None:
        while step := lane.steps.get():
            try:
                self._run(lane.runner, step)
            except Exception as error:
                for job, _ in step.owners:
                    job.call.fail(error)
            with self._lock:
                self._free_threads += step.threads
                lane.is_idle = True
                self._schedule()

    def _schedule(self) -> None:
        """Give steps to idle lanes, while there is work and there are threads to do it with.

        The first lane comes first, so steps that use every thread share one OpenMP pool. With a pool for each
        lane, OpenMP would have more threads than cores, and would put them to sleep at barriers.
        """
        self._jobs = deque(job for job in self._jobs if not job.over)
        for lane in self._lanes:
            has_threads = self._free_threads >= self._lane_threads
            if self._closed or not (has_threads and any(job.rows for job in self._jobs)):
                return
            if lane.is_idle:
                lane.is_idle = False
                lane.steps.put(self._take_step())

    def _take_step(self) -> _Step:
        self._jobs.rotate(-1)
        # Leave the other idle lanes their share of what waits.
        idle_lanes = min(len(self._lanes), self._free_threads // self._lane_threads)
        waiting_tokens = sum(job.waiting_tokens for job in self._jobs)
        lengths = [(len(row.tokens) for row in job.rows) for job in self._jobs]
        counts = pack(lengths, min(self.batch, waiting_tokens // idle_lanes), self.context.shape.sequences)
        step = _Step(self._lane_threads)
        for job, count in zip(self._jobs, counts, strict=True):
            for _ in range(count):
                step.owners.append((job, job.count - len(job.rows)))
                step.rows.append(job.take())
        is_last = not any(job.rows for job in self._jobs)
        if is_last and (waiting_tokens >= _WIDE_STEP_TOKENS or self._lone_requests >= _LONE_REQUESTS):
            step.threads = self._free_threads
        self._free_threads -= step.threads
        return step

    def _run(self, runner: EncoderRunner, step: _Step) -> None:
        for results in runner.compute(step.rows, step.threads):
            with self._lock:
                self._steps += 1
                if results is not None:
                    self._inputs += len(results)
                    for (job, index), result in zip(step.owners, results, strict=True):
                        job.results[index] = result
                    for job in dict.fromkeys(job for job, _ in step.owners):
                        self._deliver(job)
                elif self._closed or all(job.over for job, _ in step.owners):
                    return

    def _deliver(self, job: _Job) -> None:
        """Send the results that are next in order, since lanes may finish out of order."""
        ready = list(takewhile(job.results.__contains__, range(job.sent, job.count)))
        if job.sent + len(ready) < job.count and len(ready) * self._runner.width < _EVENT_VALUES:
            return
        job.sent += len(ready)
        results = np.array([job.results.pop(index) for index in ready])
        if not np.isfinite(results).all():
            cause = f"{self._name!r} computed values that are not numbers"
            job.call.fail(WorkerError("internal_error", cause, "Convert or download the weights again"))
            return
        job.call.send(_event(job.call.request, results))
        if job.sent == job.count:
            finished = pb.Finished(
                prompt_tokens=job.tokens,
                queue_ms=(job.started_at - job.arrived_at) * 1000,
                prefill_ms=(time.monotonic() - job.started_at) * 1000,
            )
            job.call.send(pb.Event(finished=finished))


def _event(request: pb.Request, results: Floats) -> pb.Event:
    if request.HasField("rerank"):
        return pb.Event(scores=pb.Scores(scores=results[:, 0].tolist()))
    vectors = results[:, : request.embed.dimensions or None]
    if request.embed.normalize:
        wide = vectors.astype(np.float64)
        vectors = np.array([row / (math.sqrt(row @ row) or 1) for row in wide])
    return pb.Event(vectors=pb.Vectors(vectors=[vector.tobytes() for vector in vectors.astype("<f4")]))
