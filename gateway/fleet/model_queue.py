"""One model's waiting requests and workers."""

import math
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property
from itertools import chain

from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import affinity
from gateway.fleet.fair_share import FairShare
from gateway.fleet.memory.fit import MemoryFitter
from gateway.fleet.request_state import RequestState
from gateway.fleet.restarts import Backoff
from gateway.fleet.worker import Worker
from gateway.keys.caller import Caller


class ModelQueue:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.waiting: deque[RequestState] = deque()
        self.running: dict[RequestState, Worker] = {}
        self.workers: list[Worker] = []
        self.backoff = Backoff()
        self.last_failure: YardError | None = None
        self.last_served_at = 0.0
        # Replicas that were lost with their node. They are started again even if no request waits.
        self.lost_replicas = 0
        # Busy workers of other models that must be evicted before this model can load.
        self.blockers: list[Worker] = []
        # True once SWAP_WAIT has passed, so that the blockers get no new requests.
        self.overdue = False
        # By whether they are for light requests.
        self._turns = {True: FairShare(), False: FairShare()}

    @cached_property
    def fitter(self) -> MemoryFitter:
        return MemoryFitter.of(self.model)

    @property
    def serving(self) -> list[Worker]:
        """The workers that take requests, now or once they have loaded."""
        return [each for each in self.workers if each.state in ("loading", "ready") and not each.retired]

    @property
    def waiting_since(self) -> float:
        """A model that has just had its turn goes behind the others, however old its requests."""
        return max(self.waiting[0].created_at, self.last_served_at) if self.waiting else math.inf

    @property
    def queued(self) -> int:
        """Requests that count against MAX_QUEUE. Those that a starting worker has slots for do not."""
        if self.blockers or any(worker.state == "ready" for worker in self.serving):
            return len(self.waiting)
        return max(0, len(self.waiting) - (self.model.spec.parallel or 1))

    def update_model(self, model: Model) -> None:
        """Switch to the model's latest config. Running requests finish on the old workers."""
        edited = model.fingerprint != self.model.fingerprint
        # A request can ask for its own context size. Keeping the larger one avoids a reload for each client.
        growth = model.spec.llama.context_size - self.model.spec.llama.context_size
        if not edited and growth < 0 and (self.serving or self.waiting):
            return
        wanted = model.spec.llama.context_size
        if not edited and growth > 0 and min((w.context_size for w in self.serving), default=0) >= wanted:
            return
        if edited or growth:
            self.backoff = Backoff()
            self.__dict__.pop("fitter", None)
            for worker in self.workers:
                worker.retire("changed")
        self.model = model

    def add(self, req_state: RequestState, *, first: bool = False) -> None:
        req_state.on_waiting(for_load=self._all_loading())
        if first:
            self.waiting.appendleft(req_state)
        else:
            self.waiting.append(req_state)

    def note_loading(self) -> None:
        loading = self._all_loading()
        for req_state in self.waiting:
            req_state.on_waiting(for_load=loading)

    def fail_waiting(self, error: YardError) -> None:
        self.lost_replicas = 0
        while self.waiting:
            self.waiting.popleft().abort(error)

    def charge(self, req_state: RequestState, tokens: int) -> None:
        self._turns[req_state.is_light].charge(req_state.caller.scope, tokens)

    def note_left(self, req_state: RequestState) -> None:
        """Call this once a request neither waits nor runs."""
        scope, light = req_state.caller.scope, req_state.is_light
        others = chain(self.running, self.waiting)
        if not any(each.caller.scope == scope and each.is_light == light for each in others):
            self._turns[light].forget(scope)

    def dispatch(self, draining: set[Worker], now: float, may_start: Callable[[Caller], bool]) -> None:
        """Hand waiting requests to workers with a free slot. Keys take turns, and each key's go in order."""
        ready = [worker for worker in self.serving if worker.state == "ready" and worker not in draining]
        for light, turns in self._turns.items():
            while self.waiting and (free := [each for each in ready if each.has_free_slot(light=light)]):
                oldest: dict[str, RequestState] = {}
                for each in self.waiting:
                    if each.is_light == light and not each.error:
                        oldest.setdefault(each.caller.scope, each)
                if not (scopes := [key for key, each in oldest.items() if light or may_start(each.caller)]):
                    break
                self.waiting.remove(req_state := oldest[turns.choose(scopes)])
                self._assign(req_state, free[0] if len(free) == 1 else _choose(req_state, free), now)

    def wants_replica(self) -> bool:
        """True when there are more requests than workers, so that one more worker would be used at once."""
        serving = self.serving
        demand = len(self.waiting) + sum(len(worker.requests) for worker in serving)
        return len(serving) < self.model.replicas and (demand > len(serving) or self.lost_replicas > 0)

    def _assign(self, req_state: RequestState, worker: Worker, now: float) -> None:
        self.last_served_at = now
        self.running[req_state] = worker
        worker.assign(req_state, self.model)

    def _all_loading(self) -> bool:
        return {worker.state for worker in self.serving} == {"loading"}


def newest_of_longest(waiting: list[RequestState]) -> RequestState:
    """The request that a full queue refuses: the newest one of the key with the most waiting."""
    counts = Counter(each.caller.scope for each in waiting)
    return max(reversed(waiting), key=lambda each: (counts[each.caller.scope], each.created_at))


def _choose(req_state: RequestState, workers: list[Worker]) -> Worker:
    return workers[affinity.choose([worker.candidate_for(req_state) for worker in workers])]
