"""One request's way through the fleet, and the account of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet.affinity import hash_blocks
from gateway.fleet.memory.gpu import device_name

if TYPE_CHECKING:
    import grpc

    from gateway.catalog import Model
    from gateway.fleet.worker import Worker


class RequestState:
    """A request with no job only asks for a load."""

    def __init__(self, model: Model, request: pb.Request, keep_alive_s: float | None) -> None:
        self.id = request.id
        self.model = model
        self.request = request
        self.job = request.WhichOneof("job")
        self.keep_alive_s = keep_alive_s
        self.created_at = time.monotonic()
        self.worker: Worker | None = None
        self.call: grpc.aio.UnaryStreamCall[pb.Request, pb.Event] | None = None
        # Set once the request has a worker or an error.
        self.settled = asyncio.Event()
        self.error: YardError | None = None
        self.accepted: pb.Accepted | None = None
        self.finished = pb.Finished()
        self.waits_for_load = False
        # Workers that it has been given to.
        self.deliveries = 0
        self.results = 0
        self.first_result_at: float | None = None
        self._waited_s: float | None = None
        self._load_s = 0.0

    @cached_property
    def block_hashes(self) -> list[int]:
        return hash_blocks(self.request)

    def assign(self, worker: Worker) -> None:
        self.worker = worker
        self._waited_s = time.monotonic() - self.created_at
        self.deliveries += 1
        self._load_s += max(0, (worker.loaded_at or 0) - max(worker.started_at, self.created_at))
        self.settled.set()

    def abort(self, error: YardError) -> None:
        """End the request with this error, wherever it is. The first error stands."""
        self.error = self.error or error
        self.settled.set()
        if self.call:
            self.call.cancel()

    def progress(self) -> tuple[str, int]:
        """The phase and the tokens so far. The worker's word is more exact, but half a second old."""
        if self.worker is None:
            return "loading" if self.waits_for_load else "queued", 0
        reported = self.worker.request_status.get(self.request.id, pb.RequestStatus())
        if self.job != "generate":
            return reported.phase or "running", 0
        phase = "decode" if self.results else reported.phase or ("prefill" if self.accepted else "queued")
        return phase, max(reported.completion_tokens, self.results)

    def describe(self) -> dict[str, Any]:
        """Sizes only, never text: crash reports hold this too."""
        phase, completion_tokens = self.progress()
        return {
            "id": self.id,
            "model": self.model.name,
            "job": self.job,
            "phase": phase,
            "prompt_tokens": self.accepted.prompt_tokens if self.accepted else 0,
            "completion_tokens": completion_tokens,
            "age_ms": _ms(time.monotonic() - self.created_at),
        }

    def receipt(self, ignored: Iterable[str] = ()) -> dict[str, Any]:
        accepted, finished = self.accepted or pb.Accepted(), self.finished
        placement = self.worker.loaded.placement if self.worker else pb.Placement()
        receipt = {
            "request_id": self.id,
            "device": device_name(placement),
            **self._times(),
            "cached_tokens": finished.cached_tokens,
            "trimmed_tokens": accepted.trimmed_tokens,
            "ignored": list(dict.fromkeys([*ignored, *accepted.ignored, *finished.ignored])),
            "placement": self.worker.placement if self.worker else None,
        }
        if finished.HasField("cache"):
            cache = finished.cache
            diverged_at = cache.diverged_at if cache.HasField("diverged_at") else None
            receipt["cache"] = {"source": cache.source, "diverged_at": diverged_at, "reason": cache.reason}
        if self.job == "generate":
            receipt["drafted_tokens"] = finished.drafted_tokens
            receipt["accepted_draft_tokens"] = finished.accepted_draft_tokens
            receipt["forced_tokens"] = finished.forced_tokens
        return receipt

    def record(self, outcome: str) -> dict[str, Any]:
        """The ended request, for the dashboard and the metrics."""
        seen, first_at = self.describe(), self.first_result_at
        done = outcome == "ok"
        return {
            "id": self.id,
            "model": self.model.name,
            "job": self.job,
            "outcome": outcome,
            "ended_at": time.time(),
            "prompt_tokens": self.finished.prompt_tokens or seen["prompt_tokens"],
            "completion_tokens": self.finished.completion_tokens if done else seen["completion_tokens"],
            "cached_tokens": self.finished.cached_tokens,
            **self._times(),
            "first_token_ms": None if first_at is None else _ms(first_at - self.created_at),
        }

    def _times(self) -> dict[str, float]:
        waited_s = time.monotonic() - self.created_at if self._waited_s is None else self._waited_s
        return {
            "queue_ms": _ms(waited_s - self._load_s + self.finished.queue_ms / 1000),
            "load_ms": _ms(self._load_s),
            "prefill_ms": round(self.finished.prefill_ms, 2),
            "decode_ms": round(self.finished.decode_ms, 2),
        }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
