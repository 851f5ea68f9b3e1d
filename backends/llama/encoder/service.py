"""Takes embedding and rerank requests, and lets the inputs of all of them share each step."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Final

import numpy as np

from backends.call import Call
from backends.errors import WorkerError
from backends.llama.encoder.inputs import Framer, Row
from backends.llama.encoder.network import Network
from backends.llama.encoder.packing import pack
from backends.llama.encoder.tensors import Floats
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.protocol import worker_pb2 as pb

# With two, one huge request does not hold up the small ones.
_TOKENIZING_THREADS: Final = 2
# Each message costs both processes CPU, so results wait until there is this much to send.
_EVENT_VALUES: Final = 1 << 16


@dataclass
class _Job:
    call: Call
    rows: deque[Row]
    tokens: int
    arrived_at: float
    started_at: float = 0.0
    results: list[Floats] = field(default_factory=list)

    @property
    def over(self) -> bool:
        return self.call.cancelled or self.call.ended


class Encoder:
    def __init__(self, model: Model, spec: pb.ModelSpec, vocabulary: LlamaVocabulary) -> None:
        self._network = network = Network(model, spec)
        self.context, self.context_size, self.batch = network.context, network.context_size, network.batch
        self.warnings = network.warnings
        self.abilities = {"rerank" if network.ranks else "embeddings"}
        self._name = spec.name
        self._framer = Framer(model, vocabulary, spec.name, network.context_size)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "tokenize")
        self._changed = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._steps = self._inputs = 0
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="encoder", daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        self._tokenizing.submit(self._admit, call, time.monotonic())

    def status(self) -> pb.Status:
        counters = {"encoder_steps": self._steps, "encoder_inputs": self._inputs}
        steps = self._steps + self._network.pulse.beats
        return pb.Status(steps=steps, busy=bool(self._jobs), counters=counters)

    def close(self) -> None:
        """Stop after the step in progress."""
        self._tokenizing.shutdown(wait=False, cancel_futures=True)
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _admit(self, call: Call, arrived_at: float) -> None:
        try:
            rows = deque(takewhile(lambda _: not call.cancelled, self._read(call.request)))
        except Exception as error:
            call.fail(error)
            return
        tokens, trimmed = sum(len(row.tokens) for row in rows), sum(row.trimmed for row in rows)
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=tokens, trimmed_tokens=trimmed)))
        if not rows:
            call.send(pb.Event(finished=pb.Finished()))
            return
        with self._changed:
            self._jobs.append(_Job(call, rows, tokens, arrived_at))
            self._changed.notify()

    def _read(self, request: pb.Request) -> Iterator[Row]:
        wanted = "rerank" if request.HasField("rerank") else "embeddings"
        if wanted not in self.abilities:
            cause = f"{self._name!r} does not support {wanted}; it can do: {', '.join(self.abilities)}"
            raise WorkerError("unsupported_operation", cause, f"Name a model that supports {wanted}", "model")
        if self._network.ranks:
            return self._framer.pairs(request.rerank)
        if (asked := request.embed.dimensions) > (width := self._network.width):
            cause = f"dimensions is {asked}, but {self._name!r} has {width}"
            raise WorkerError("invalid_request", cause, f"Ask for at most {width}", "dimensions")
        return self._framer.texts(request.embed)

    def _serve(self) -> None:
        while step := self._next_step():
            try:
                self._run(step)
            except Exception as error:
                for job, _ in step:
                    job.call.fail(error)

    def _next_step(self) -> list[tuple[_Job, int]]:
        """Wait for work, and say how many rows each job gives. Empty once closed."""
        with self._changed:
            self._jobs.rotate(-1)
            while not self._closed:
                self._jobs = deque(job for job in self._jobs if not job.over)
                if self._jobs:
                    lengths = [(len(row.tokens) for row in job.rows) for job in self._jobs]
                    counts = pack(lengths, self.batch, self.context.shape.sequences)
                    return [(job, count) for job, count in zip(self._jobs, counts, strict=True) if count]
                self._changed.wait()
        return []

    def _run(self, step: list[tuple[_Job, int]]) -> None:
        for job, _ in step:
            job.started_at = job.started_at or time.monotonic()
            job.call.phase = "prefill"
        rows = [job.rows.popleft() for job, count in step for _ in range(count)]
        for results in self._network.compute(rows):
            self._steps += 1
            if results is not None:
                self._inputs += len(rows)
                each = iter(results)
                for job, count in step:
                    job.results += islice(each, count)
                    self._deliver(job)
            elif self._closed or all(job.over for job, _ in step):
                return

    def _deliver(self, job: _Job) -> None:
        if job.rows and len(job.results) * self._network.width < _EVENT_VALUES:
            return
        results, job.results = np.stack(job.results), []
        if not np.isfinite(results).all():
            cause = f"{self._name!r} computed values that are not numbers"
            job.call.fail(WorkerError("internal_error", cause, "Convert or download the weights again"))
            return
        job.call.send(_event(job.call.request, results))
        if not job.rows:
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
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        vectors = (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
    return pb.Event(vectors=pb.Vectors(vectors=[vector.tobytes() for vector in vectors.astype("<f4")]))
