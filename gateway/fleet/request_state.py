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
from gateway.fleet.timeline import Timeline, to_ms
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
        self._timeline = Timeline(self.created_at)
        # The time and the count of tokens up to which `take_decoded` has reported.
        self._decoded: tuple[float, int] | None = None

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
        self._timeline.on_waiting(self._clock.now(), for_load)

    def on_assigned(self, worker: AssignedWorker) -> None:
        self._worker = worker
        self._attempts += 1
        self._timeline.on_assigned(self._clock.now(), worker.started_at, worker.loaded_at)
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
                    self._timeline.first_result_at = self._clock.now()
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

    def take_decoded(self) -> tuple[int, float, float] | None:
        """The tokens since the last call, and from when to when. The first token is the prefill's."""
        now, first_at = self._clock.now(), self._timeline.first_result_at
        if self.job != "generate" or first_at is None:
            return None
        # A short reply can arrive in one message.
        since, before = self._decoded or (min(first_at, now - self.finished.decode_ms / 1000), 1)
        if (count := self.tokens()["completion_tokens"]) <= before:
            return None
        self._decoded = (now, count)
        return count - before, since, now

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
            "age_ms": to_ms(self._clock.now() - self.created_at),
        }

    def receipt(self, ignored: Iterable[str] = ()) -> dict[str, Any]:
        accepted, finished = self.accepted or pb.Accepted(), self.finished
        placement = self._worker.loaded.placement if self._worker else pb.Placement()
        receipt = {
            "request_id": self.id,
            "model": self.model.name,
            **({"preset": self.model.preset.name} if self.model.preset else {}),
            "device": device_name(placement),
            **self._timeline.times(self._clock.now(), finished),
            "cached_tokens": finished.cached_tokens,
            "trimmed_tokens": accepted.trimmed_tokens,
            "ignored": list(dict.fromkeys([*ignored, *accepted.ignored, *finished.ignored])),
            "placement": self._worker.placement if self._worker else None,
        }
        if accepted.tool_format:
            receipt["tool_format"] = accepted.tool_format
        if cache := self._cache_report():
            receipt["cache"] = cache
        if self.job == "generate":
            receipt["drafted_tokens"] = finished.drafted_tokens
            receipt["accepted_draft_tokens"] = finished.accepted_draft_tokens
            receipt["forced_tokens"] = finished.forced_tokens
        return receipt

    def record(self, outcome: str) -> dict[str, Any]:
        """The record of the ended request, for the dashboard and the metrics."""
        now, first_at = self._clock.now(), self._timeline.first_result_at
        times, phases = self._measured_times(now)
        return {
            "id": self.id,
            "model": self.model.name,
            "job": self.job,
            "key": self.caller.name,
            "outcome": outcome,
            "started_at": time.time() - (now - self.created_at),
            "ended_at": time.time(),
            **self.tokens(),
            **times,
            "phases": phases,
            "total_ms": to_ms(now - self.created_at),
            "first_token_ms": None if first_at is None else to_ms(first_at - self.created_at),
            "cache": self._cache_report(),
        }

    def _measured_times(self, now: float) -> tuple[dict[str, float], dict[str, float]]:
        """The four times of a receipt, and those of only the phases that ran."""
        timeline = self._timeline
        if self.job == "generate" and not self._has_finished:
            times = timeline.times_until(now, self.progress()[0])
        else:
            times = timeline.times(now, self.finished)
        phases = {name.removesuffix("_ms"): ms for name, ms in times.items() if ms or name == "queue_ms"}
        if self.job != "generate" and timeline.assigned_at and not phases.keys() & {"prefill", "decode"}:
            phases["run"] = to_ms(now - timeline.assigned_at)
        return times, phases

    def _cache_report(self) -> dict[str, Any] | None:
        if not self.finished.HasField("cache"):
            return None
        cache = self.finished.cache
        diverged_at = cache.diverged_at if cache.HasField("diverged_at") else None
        return {"source": cache.source, "diverged_at": diverged_at, "reason": cache.reason}

    def _reported(self) -> pb.RequestStatus:
        statuses = self._worker.request_status if self._worker else {}
        return statuses.get(self.request.id) or pb.RequestStatus()


def to_error(error: pb.Error) -> YardError:
    return YardError(
        error.code or "internal_error",
        error.cause,
        error.remedy,
        param=error.param or None,
        retry_after_s=error.retry_after_s or None,
    )
