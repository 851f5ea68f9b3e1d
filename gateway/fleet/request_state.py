"""The state of one request, from the queue to its last event."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Protocol

from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet.affinity import hash_blocks
from gateway.fleet.clock import Clock
from gateway.fleet.memory.gpu import device_name
from gateway.fleet.streams import WorkerCall
from gateway.keys.caller import ANONYMOUS, Caller

# The most workers that one request is given to, so that it ends even if each of them dies.
MAX_ATTEMPTS = 3
# Each running replica, and each node with a build of its own, may crash once in the same optional CPU path.
MAX_FALLBACK_ATTEMPTS = 8


class AssignedWorker(Protocol):
    """What a request reads of the worker that runs it."""

    loaded: pb.Loaded
    placement: dict[str, Any]
    request_status: Mapping[str, pb.RequestStatus]
    started_at: float
    loaded_at: float | None

    @property
    def falls_back(self) -> bool: ...


class RequestState:
    """Only its own methods change it. A request with no job only asks for the model to be loaded."""

    def __init__(
        self,
        model: Model,
        request: pb.Request,
        keep_alive_s: float | None,
        clock: Clock,
        caller: Caller = ANONYMOUS,
    ) -> None:
        self.id = request.id
        self.caller = caller
        self.model = model
        self.request = request
        self.job = request.WhichOneof("job")
        # Counting tokens and asking for a load compute nothing, so they take no slot and count as no usage.
        self.is_light = self.job in (None, "tokenize")
        self.keep_alive_s = keep_alive_s
        self.created_at = clock.now()
        # Set once the request has a worker or an error.
        self.settled = asyncio.Event()
        self.error: YardError | None = None
        self.accepted: pb.Accepted | None = None
        self.finished = pb.Finished()
        self.waits_for_load = False
        self._clock = clock
        self._worker: AssignedWorker | None = None
        self._call: WorkerCall | None = None
        self._attempts = 0
        self._has_finished = False
        self._results = 0
        self._progress = pb.RequestStatus()
        self._charged: dict[str, int] = {}
        self._first_result_at: float | None = None
        self._waited_s: float | None = None
        self._load_s = 0.0

    @cached_property
    def block_hashes(self) -> list[int]:
        return hash_blocks(self.request)

    @property
    def has_results(self) -> bool:
        return self._results > 0

    @property
    def may_retry(self) -> bool:
        """Whether it may go to another worker, now that its own has died."""
        limit = MAX_FALLBACK_ATTEMPTS if self._worker and self._worker.falls_back else MAX_ATTEMPTS
        return not self.error and self._attempts < limit

    def on_waiting(self, for_load: bool) -> None:
        """Note whether it waits for the model to load, or for its turn."""
        self.waits_for_load = for_load

    def on_assigned(self, worker: AssignedWorker) -> None:
        self._worker = worker
        self._waited_s = self._clock.now() - self.created_at
        self._attempts += 1
        self._load_s += max(0, (worker.loaded_at or 0) - max(worker.started_at, self.created_at))
        self.settled.set()

    def on_sent(self, call: WorkerCall) -> None:
        self._call = call

    def on_event(self, event: pb.Event) -> None:
        """Record an event of the worker. Raises YardError if the event is an error."""
        match event.WhichOneof("kind"):
            case "error":
                raise to_error(event.error)
            case "accepted":
                self.accepted = event.accepted
            case "finished":
                self.finished, self._has_finished = event.finished, True
            case _:
                if not self._results:
                    self._first_result_at = self._clock.now()
                self._results += 1
                if event.HasField("progress"):
                    self._progress = event.progress

    def requeue(self) -> None:
        """Forget the worker that died, and wait for another."""
        self._worker = self._call = self.accepted = None
        self.settled.clear()

    def abort(self, error: YardError) -> None:
        """End the request with this error, whether it waits or runs. Only the first error is kept."""
        self.error = self.error or error
        self.settled.set()
        self.cancel_call()

    def cancel_call(self) -> None:
        if self._call:
            self._call.cancel()

    def progress(self) -> tuple[str, int]:
        """The phase and the tokens so far. The worker's figures are exact, but up to half a second old."""
        if self._worker is None:
            return "loading" if self.waits_for_load else "queued", 0
        reported = self._reported()
        if self.job != "generate":
            return reported.phase or "running", 0
        phase = "decode" if self._results else reported.phase or ("prefill" if self.accepted else "queued")
        return phase, max(reported.completion_tokens, self._progress.completion_tokens or self._results)

    def tokens(self) -> dict[str, int]:
        """The receipt's counts once it has finished, and otherwise what it has used so far."""
        if self._has_finished:
            prompt, completion = self.finished.prompt_tokens, self.finished.completion_tokens
            cached = self.finished.cached_tokens
        else:
            prompt, completion = 0, self.progress()[1]
            cached = self._progress.cached_tokens or self._reported().cached_tokens
        prompt = prompt or (self.accepted.prompt_tokens if self.accepted else 0)
        return {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": completion}

    def take_new_tokens(self) -> dict[str, int]:
        """How `tokens` has changed since the last call."""
        before, self._charged = self._charged, self.tokens()
        return {name: count - before.get(name, 0) for name, count in self._charged.items()}

    def describe(self) -> dict[str, Any]:
        """This goes into crash reports too, so it holds sizes and never the request's text."""
        phase, completion_tokens = self.progress()
        return {
            "id": self.id,
            "model": self.model.name,
            "job": self.job,
            "phase": phase,
            "prompt_tokens": self.accepted.prompt_tokens if self.accepted else 0,
            "completion_tokens": completion_tokens,
            "age_ms": _ms(self._clock.now() - self.created_at),
        }

    def receipt(self, ignored: Iterable[str] = ()) -> dict[str, Any]:
        accepted, finished = self.accepted or pb.Accepted(), self.finished
        placement = self._worker.loaded.placement if self._worker else pb.Placement()
        receipt = {
            "request_id": self.id,
            "model": self.model.name,
            **({"preset": self.model.preset.name} if self.model.preset else {}),
            "device": device_name(placement),
            **self._times(),
            "cached_tokens": finished.cached_tokens,
            "trimmed_tokens": accepted.trimmed_tokens,
            "ignored": list(dict.fromkeys([*ignored, *accepted.ignored, *finished.ignored])),
            "placement": self._worker.placement if self._worker else None,
        }
        if accepted.tool_format:
            receipt["tool_format"] = accepted.tool_format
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
        """The record of the ended request, for the dashboard and the metrics."""
        first_at = self._first_result_at
        return {
            "id": self.id,
            "model": self.model.name,
            "job": self.job,
            "key": self.caller.name,
            "outcome": outcome,
            "ended_at": time.time(),
            **self.tokens(),
            **self._times(),
            "first_token_ms": None if first_at is None else _ms(first_at - self.created_at),
        }

    def _reported(self) -> pb.RequestStatus:
        statuses = self._worker.request_status if self._worker else {}
        return statuses.get(self.request.id) or pb.RequestStatus()

    def _times(self) -> dict[str, float]:
        waited_s = self._clock.now() - self.created_at if self._waited_s is None else self._waited_s
        return {
            "queue_ms": _ms(waited_s - self._load_s + self.finished.queue_ms / 1000),
            "load_ms": _ms(self._load_s),
            "prefill_ms": round(self.finished.prefill_ms, 2),
            "decode_ms": round(self.finished.decode_ms, 2),
        }


def to_error(error: pb.Error) -> YardError:
    return YardError(
        error.code or "internal_error",
        error.cause,
        error.remedy,
        param=error.param or None,
        retry_after_s=error.retry_after_s or None,
    )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
