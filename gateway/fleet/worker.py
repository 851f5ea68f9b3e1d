"""A worker as the scheduler sees it: its state and its requests. `ProcessWorker` adds the process."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field

from backends.markers import PAUSED
from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import affinity, views
from gateway.fleet.clock import Clock
from gateway.fleet.crashes.recovery import Recovery
from gateway.fleet.crashes.redact import texts_of
from gateway.fleet.fallback.store import Fallback
from gateway.fleet.launch.launcher import ClusterWait, Process
from gateway.fleet.lifecycle import Event, State, next_state
from gateway.fleet.memory.fit import FittedSpec
from gateway.fleet.request_state import RequestState
from gateway.fleet.snapshot import InFlight, WorkerSnapshot, stamp_files
from gateway.fleet.streams import WorkerCall

LIGHT_SLOTS = 8


@dataclass(frozen=True)
class Failure:
    """Why a worker ended without being asked to."""

    error: YardError
    # The diagnosis in its crash report, if it has one.
    diagnosis: str | None = None
    recovery: Recovery = field(default_factory=Recovery)


@dataclass(frozen=True)
class WorkerCallbacks:
    # Called when the worker becomes ready, when it is gone, and as its load advances.
    on_change: Callable[["Worker"], None]
    # Called when a request pauses for its reader, since that frees a slot.
    on_free_slot: Callable[[], None]


class Worker(ABC):
    """Only its own methods change it. The scheduler calls `assign`, `release`, `retire` and `stop`."""

    def __init__(self, model: Model, fitted: FittedSpec, callbacks: WorkerCallbacks, clock: Clock) -> None:
        self.model = model
        self.spec = fitted.spec
        self.estimate = fitted.estimate
        self.process: Process | None = None
        # The optional CPU paths that it runs without because of earlier crashes.
        self.fallbacks: tuple[Fallback, ...] = ()
        self.load_phase, self.load_fraction = "starting", 0.0
        self.cluster_wait: ClusterWait | None = None
        self.loaded = pb.Loaded()
        self.placement = views.placement(model, self.loaded.placement, self.fallbacks)
        self.status = pb.Status()
        self.request_status: Mapping[str, pb.RequestStatus] = {}
        self.started_at = self.last_used_at = clock.now()
        self.loaded_at: float | None = None
        self.failure: Failure | None = None
        self._callbacks = callbacks
        self._clock = clock
        self._state: State = "loading"
        self._requests: set[RequestState] = set()
        # Requests that hold no slot while they wait for their readers.
        self._paused = 0
        self._retired: str | None = None
        self._keep_alive_s = model.keep_alive_s
        self._prefixes = affinity.PrefixIndex()
        self._file_stamps = stamp_files(model.files)
        self._at_failure = InFlight()
        self._bystanders: Set[RequestState] = frozenset()

    @property
    def state(self) -> State:
        return self._state

    @property
    def requests(self) -> Set[RequestState]:
        return self._requests

    @property
    def retired(self) -> str | None:
        """The reason for which it takes no more requests, and is stopped after its last."""
        return self._retired

    @property
    def slots(self) -> int:
        return self.loaded.parallel or self.spec.parallel or 1

    def has_free_slot(self, *, light: bool) -> bool:
        """Light requests have slots of their own, so that neither kind waits for the other."""
        taken = sum(req_state.is_light == light for req_state in self._requests)
        return taken < (LIGHT_SLOTS if light else self.slots + self._paused)

    @property
    def expires_at(self) -> float:
        """When it may be unloaded for being idle, by its clock."""
        if self._requests or self._state != "ready" or self.never_expires:
            return math.inf
        return self.last_used_at + self._keep_alive_s

    @property
    def falls_back(self) -> bool:
        """It crashed in an optional CPU path, which the next worker will not use."""
        return bool(self.failure and self.failure.recovery.disabled)

    def is_bystander(self, req_state: RequestState) -> bool:
        """Whether another request is the likelier cause of its crash.

        A crash does not say which request caused it. The newest is blamed, since the worker was running the
        others without harm until that one came. If that is wrong, the next crash has one suspect fewer.
        """
        return req_state in self._bystanders

    def candidate_for(self, req_state: RequestState) -> affinity.Candidate:
        matched_blocks = self._prefixes.match(req_state.block_hashes)
        return affinity.Candidate(matched_blocks, len(self._requests), self.last_used_at)

    def snapshot(self) -> WorkerSnapshot:
        process = self.process
        return WorkerSnapshot(
            model=self.model,
            # The spec is edited during the load. The other messages are only ever replaced.
            spec=copy.deepcopy(self.spec),
            estimate=self.estimate,
            state=self._state,
            is_retired=self._retired is not None,
            has_loaded=self.loaded_at is not None,
            load_phase=self.load_phase,
            load_fraction=self.load_fraction,
            loaded=self.loaded,
            placement=self.placement,
            status=self.status,
            fallbacks=self.fallbacks,
            activity=self._activity(),
            active_requests=len(self._requests),
            slots=self.slots,
            keep_alive_s=None if self.never_expires else self._keep_alive_s,
            expires_in_s=self.expires_at - self._clock.now(),
            pid=process.pid if process else None,
            node=process.node if process else None,
            build_id=process.build_id if process else None,
            memory_bytes=process.resident_bytes() if process else 0,
            file_stamps=self._file_stamps,
            at_failure=self._at_failure,
        )

    @property
    def context_size(self) -> int:
        """What it reported once it had loaded, or else what it was started with."""
        return self.loaded.context_size or self.spec.llama.context_size

    def assign(self, req_state: RequestState, model: Model) -> None:
        """Give the request a slot. `model` is the latest config, whose keep-alive time may be newer."""
        self._requests.add(req_state)
        self._keep_alive_s = model.keep_alive_s if req_state.keep_alive_s is None else req_state.keep_alive_s
        self.last_used_at = self._clock.now()
        if model.replicas > 1:
            self._prefixes.add(req_state.block_hashes)
        req_state.on_assigned(self)

    def release(self, req_state: RequestState) -> None:
        self._requests.discard(req_state)
        self.last_used_at = self._clock.now()

    def retire(self, reason: str) -> None:
        """Take no more requests. Only the first reason is kept."""
        self._retired = self._retired or reason

    def stop(self) -> None:
        """Safe to call at any time, and more than once. `gone` waits for the effect."""
        if self._advance("stop"):
            self._begin_stop()

    @abstractmethod
    def send(self, request: pb.Request) -> WorkerCall: ...

    @abstractmethod
    async def refresh(self, timeout_s: float) -> None:
        """Bring `status` up to date, unless the worker is idle or does not answer in time."""

    @abstractmethod
    async def explain_broken_call(self) -> YardError:
        """After a call ended without its last event, wait for the worker's end and give its cause."""

    @abstractmethod
    async def gone(self) -> None:
        """Wait until it has ended."""

    @abstractmethod
    def _begin_stop(self) -> None:
        """Start to end the process, without waiting. `_on_exit` must follow."""

    def _set_load_phase(self, phase: str | ClusterWait, fraction: float) -> None:
        self.cluster_wait = phase if isinstance(phase, ClusterWait) else None
        self.load_phase = phase.value if isinstance(phase, ClusterWait) else phase
        self.load_fraction = fraction if 0 <= fraction <= 1 else 0

    def _on_loaded(self, loaded: pb.Loaded) -> None:
        self._advance("loaded")
        self.loaded = loaded
        self.placement = views.placement(self.model, loaded.placement, self.fallbacks)
        self.loaded_at = self.last_used_at = self._clock.now()
        self._callbacks.on_change(self)

    def _on_status(self, status: pb.Status) -> None:
        self.status = status
        self.request_status = {request.id: request for request in status.requests}
        before, self._paused = self._paused, sum(request.phase == PAUSED for request in status.requests)
        if self._paused > before:
            self._callbacks.on_free_slot()

    def _on_failing(self, recent: Iterable[bytes] = ()) -> bool:
        """Take no more requests, and note those in flight before they leave. True if it was ready."""
        if not self._advance("fail"):
            return False
        self._bystanders = set(sorted(self._requests, key=lambda each: each.created_at)[:-1])
        self._at_failure = InFlight(
            self._activity(),
            tuple(each.describe() | {"request_bytes": each.request.ByteSize()} for each in self._requests),
            texts_of((*recent, *(each.request.SerializeToString() for each in self._requests))),
        )
        return True

    def _on_exit(self, failure: Failure | None) -> None:
        self._advance("exit")
        self.failure = failure
        self._callbacks.on_change(self)

    def _advance(self, event: Event) -> bool:
        """The only place where the state changes. True if it did."""
        before, self._state = self._state, next_state(self._state, event)
        return self._state != before

    @property
    def never_expires(self) -> bool:
        return self.model.pinned or not 0 <= self._keep_alive_s < math.inf

    def _activity(self) -> str:
        phases = {req_state.progress()[0] for req_state in self._requests}
        # A step that holds any prompt tokens spends most of its time on them.
        return "prefill" if "prefill" in phases else min(phases - {"queued"} or phases, default="idle")


# Starts a worker, which is `loading` when this returns.
WorkerFactory = Callable[[Model, FittedSpec, WorkerCallbacks, Clock], Worker]
