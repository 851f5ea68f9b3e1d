"""Decides, after every change, which requests run and which workers start and stop. Nothing here waits."""

import logging
import math
from collections.abc import Hashable
from contextlib import suppress
from copy import deepcopy

from backends.errors import WorkerError
from gateway.catalog import Model
from gateway.errors import YardError, as_yard_error
from gateway.fleet import admission, views
from gateway.fleet.clock import Clock, Timer
from gateway.fleet.launch import preflight
from gateway.fleet.launch.launcher import ClusterWait, Launcher
from gateway.fleet.memory import gpu, gpu_fit
from gateway.fleet.memory.fit import FittedSpec
from gateway.fleet.model_queue import ModelQueue, newest_of_longest
from gateway.fleet.observer import Observer
from gateway.fleet.request_state import RequestState
from gateway.fleet.restarts import Backoff
from gateway.fleet.worker import Failure, Worker, WorkerCallbacks, WorkerFactory
from gateway.keys.caller import Caller
from gateway.settings import Settings
from gateway.units import format_bytes

# Free memory changes with no event, so a model that waits for memory checks again this often.
RETRY_S = 1.0
# This is a public value of the label `reason` of llamayard_evictions_total.
EVICTED_FOR_ANOTHER_MODEL = "room"

PlannedContexts = dict[Hashable, int | None]

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        observer: Observer,
        create_worker: WorkerFactory,
        clock: Clock,
    ) -> None:
        self.queues: dict[str, ModelQueue] = {}
        self.closed = False
        self.gpus = gpu.GpuMemory(lambda: [worker.loaded.placement for worker in self.workers], clock.now)
        self._settings = settings
        self._launcher = launcher
        self._observer = observer
        self._create_worker = create_worker
        self._clock = clock
        self._callbacks = WorkerCallbacks(self._on_worker_change, self.advance)
        self._timer: Timer | None = None
        self._wake_at = math.inf

    @property
    def workers(self) -> list[Worker]:
        return [worker for queue in self.queues.values() for worker in queue.workers]

    def submit(self, req_state: RequestState) -> None:
        """Queue a request. Raises YardError if it is refused; the caller must still `release` it."""
        model = req_state.model
        queue = self.queues.get(model.name) or self.queues.setdefault(model.name, ModelQueue(model))
        queue.update_model(model)
        queue.add(req_state)
        self.advance()
        limit = self._settings.max_queue
        if req_state.settled.is_set() or sum(each.queued for each in self.queues.values()) <= limit:
            return
        refused = newest_of_longest([each for queue in self.queues.values() for each in queue.waiting])
        error = YardError(
            "queue_full",
            f"The queue is full: {limit} requests are waiting already",
            self.remedy_for_waiting(refused, "MAX_QUEUE"),
            retry_after_s=1,
        )
        if refused is req_state:
            raise error
        refused.abort(error)
        self.release(refused)

    def remedy_for_waiting(self, req_state: RequestState, setting: str) -> str:
        caller, name = req_state.caller, req_state.model.name
        if req_state.is_light or self._may_start(caller):
            return f"Try again shortly, or raise {setting} or the `parallel` key of {name!r}"
        return f"Send fewer at once: the key {caller.name!r} may run {caller.limits.max_parallel} at a time"

    def requeue(self, req_state: RequestState) -> None:
        """Put a request whose worker died at the front of the queue, even if the queue is full."""
        queue = self.queues[req_state.model.name]
        if worker := queue.running.pop(req_state, None):
            worker.release(req_state)
        req_state.requeue()
        queue.add(req_state, first=True)
        self.advance()

    def context_size(self, model: Model, planned: PlannedContexts) -> int | None:
        """The context that a request would get now. None if the model has none, or could not be loaded."""
        queue = self.queues.get(model.name)
        is_current = queue is not None and queue.model.fingerprint == model.fingerprint
        serving = queue.serving if queue and is_current else []
        if model.context_is_default and not model.facts:
            # With no header to go by, only the backend knows.
            return min((worker.loaded.context_size for worker in serving), default=0) or None
        if serving:
            return min(worker.context_size for worker in serving) or None
        if not model.context_is_default:
            return model.spec.llama.context_size or None
        if queue and queue.workers:
            # Its plan counts the memory that these will give back.
            return self._planned_context(model)
        if (key := _what_a_plan_reads(model)) not in planned:
            planned[key] = self._planned_context(model)
        return planned[key]

    def _planned_context(self, model: Model) -> int | None:
        try:
            plan = self._plan(ModelQueue(model))
            return gpu_fit.expected_context(model, plan.fitted.spec, plan.gpus)
        except (YardError, WorkerError, OSError):
            return None

    def worker_of(self, req_state: RequestState) -> Worker:
        return self.queues[req_state.model.name].running[req_state]

    def release(self, req_state: RequestState, succeeded: bool = False) -> None:
        """Free whatever the request holds: its place in the queue, or its slot."""
        queue = self.queues[req_state.model.name]
        if worker := queue.running.pop(req_state, None):
            worker.release(req_state)
            if succeeded and not worker.retired:
                queue.backoff = Backoff()
        else:
            with suppress(ValueError):
                queue.waiting.remove(req_state)
        queue.note_left(req_state)
        self.advance()

    def advance(self) -> None:
        """Dispatch requests, stop and start workers, and set a timer for the next deadline."""
        if self.closed:
            return
        now, self._wake_at = self._clock.now(), math.inf
        queues = list(self.queues.values())
        draining = {
            worker for queue in queues if queue.overdue and queue.waiting for worker in queue.blockers
        }
        for queue in queues:
            queue.dispatch(draining, now, self._may_start)
            self._stop_finished(queue, now)
            queue.blockers, queue.overdue = [], False
        self._start_wanted(queues, now)
        if draining - {worker for queue in queues if queue.overdue for worker in queue.blockers}:
            # A worker that was being drained no longer blocks any model, so it may take requests again.
            self._wake(now)
        if self._timer:
            self._timer.cancel()
        if self._wake_at < math.inf:
            self._timer = self._clock.call_later(self._wake_at - now + 0.001, self.advance)

    def _may_start(self, caller: Caller) -> bool:
        if (limit := caller.limits.max_parallel) is None:
            return True
        running = (each for queue in self.queues.values() for each in queue.running if not each.is_light)
        return sum(each.caller.scope == caller.scope for each in running) < limit

    def _wake(self, moment: float) -> None:
        self._wake_at = min(self._wake_at, moment)

    def _stop_finished(self, queue: ModelQueue, now: float) -> None:
        for worker in queue.workers:
            if worker.retired and not worker.requests:
                self._evict(worker, worker.retired)
            elif worker.expires_at <= now:
                self._evict(worker, "idle")
            else:
                self._wake(worker.expires_at)

    def _start_wanted(self, queues: list[ModelQueue], now: float) -> None:
        unserved = [queue for queue in queues if queue.waiting and not queue.serving]
        for queue in sorted(unserved, key=lambda queue: queue.waiting_since):
            try:
                if self._start_first(queue, now):
                    # Later models must not take the memory that is being freed for this one.
                    return
            except (YardError, OSError) as error:
                queue.fail_waiting(as_yard_error(error))
        for queue in queues:
            if queue.model.replicas > 1 or queue.lost_replicas:
                self._start_replica(queue, now)
            if queue.waiting and {worker.cluster_wait for worker in queue.serving} == {ClusterWait.UNPLACED}:
                self._free_a_node(queue, now)

    def _start_first(self, queue: ModelQueue, now: float) -> bool:
        """Start the model's first worker if it can start. True while others are being evicted for it."""
        start_at = queue.backoff.next_start_at(self._settings.crash_cooldown_s)
        if now < start_at and queue.backoff.is_crash_loop:
            raise _crash_loop(queue, start_at - now)
        # A worker that is still crashing has not yet been counted in the back-off.
        if now < start_at or any(
            worker.state == "stopping" and not worker.retired for worker in queue.workers
        ):
            self._wake(start_at if now < start_at else math.inf)
            return False
        if problem := preflight.problem(queue.model, self._launcher.local):
            raise problem
        if not self._gpus_are_settled(queue):
            return False
        plan = self._plan(queue)
        if not plan.victims:
            queue.lost_replicas = max(0, queue.lost_replicas - 1)
            self._start(queue, plan.fitted)
            return False
        return self._evict_when_idle(queue, plan.victims, now)

    def _gpus_are_settled(self, queue: ModelQueue) -> bool:
        """A worker fits itself to the GPU memory that is free, so two must not load onto a GPU at once."""
        gpus = self.gpus.current()
        if not gpu_fit.cards_for(queue.model.spec, gpus):
            return True
        if any(each.state == "loading" and gpu_fit.cards_for(each.spec, gpus) for each in self.workers):
            return False
        return self.gpus.is_fresh(queue.waiting_since if queue.waiting else -math.inf, self.advance)

    def _evict_when_idle(self, queue: ModelQueue, victims: list[Worker], now: float) -> bool:
        """Evict the victims once all are idle. After SWAP_WAIT, the busy ones get no new requests."""
        self._wake(now + RETRY_S)
        if not any(map(self._is_busy, victims)):
            for victim in victims:
                self._evict(victim, EVICTED_FOR_ANOTHER_MODEL)
            return True
        queue.blockers = victims
        # Each model gets a turn of its own before it must give way, or two would swap for every request.
        turn_began = max(victim.loaded_at or now for victim in victims)
        due_at = max(queue.waiting_since, turn_began) + self._settings.swap_wait_s
        queue.overdue = now >= due_at
        if not queue.overdue:
            self._wake(due_at)
        elif not any(victim.requests for victim in victims):
            for victim in victims:
                self._evict(victim, EVICTED_FOR_ANOTHER_MODEL)
        return queue.overdue

    def _free_a_node(self, queue: ModelQueue, now: float) -> None:
        """No node of the cluster can take the model, so evict one more worker of another model."""
        others = [each for each in self.workers if each.process and each.model.name != queue.model.name]
        if not any(worker.state == "stopping" for worker in others):
            movable = [worker for worker in others if not worker.model.pinned]
            movable.sort(key=lambda worker: (self._is_busy(worker), worker.last_used_at))
            if movable:
                self._evict_when_idle(queue, movable[:1], now)

    def _start_replica(self, queue: ModelQueue, now: float) -> None:
        """A replica is optional, so it evicts no other model, and no request fails if it cannot start."""
        if not queue.wants_replica() or now < queue.backoff.next_start_at(self._settings.crash_cooldown_s):
            return
        if not self._gpus_are_settled(queue):
            return
        # Wait for the first worker, since the model may not load at all.
        if queue.lost_replicas or any(worker.state == "ready" for worker in queue.serving):
            queue.lost_replicas = max(0, queue.lost_replicas - 1)
            with suppress(YardError, OSError):
                if not (plan := self._plan(queue)).victims:
                    self._start(queue, plan.fitted)

    def _plan(self, queue: ModelQueue) -> admission.AdmissionPlan:
        queues, max_models = list(self.queues.values()), self._settings.max_loaded_models
        return admission.plan(queue, queues, self._launcher, max_models, self.gpus.current())

    def _is_busy(self, worker: Worker) -> bool:
        queue = self.queues[worker.model.name]
        return bool(worker.requests or (queue.waiting and worker in queue.serving))

    def _start(self, queue: ModelQueue, fitted: FittedSpec) -> None:
        queue.workers.append(self._create_worker(queue.model, fitted, self._callbacks, self._clock))
        queue.note_loading()
        log.info(
            "Loading %r, which should take %s", queue.model.name, format_bytes(fitted.estimate.total_bytes)
        )

    def _evict(self, worker: Worker, reason: str) -> None:
        if worker.state in ("loading", "ready"):
            log.info("Unloading %r (%s)", worker.model.name, reason)
            self._observer.worker_evicted(worker.model.name, reason)
            worker.retire(reason)
            worker.stop()

    def _on_worker_change(self, worker: Worker) -> None:
        queue = self.queues[worker.model.name]
        if worker.state == "ready":
            if self._launcher.local:
                self.gpus.note_load(worker.loaded, worker.started_at)
            _log_loaded(worker, self._clock.now())
            self._observer.worker_loaded(worker.model.name)
        elif worker.state == "gone":
            queue.workers.remove(worker)
            if worker.failure:
                self._on_failure(queue, worker, worker.failure)
        queue.note_loading()
        self.advance()

    def _on_failure(self, queue: ModelQueue, worker: Worker, failure: Failure) -> None:
        log.error("%s", failure.error)
        if failure.diagnosis:
            self._observer.worker_crashed(worker.model.name, failure.diagnosis)
        for other in self.workers:
            if set(other.fallbacks) & set(failure.recovery.withdrawn):
                # Its fallback was withdrawn, and without a restart it would stay on the slower path.
                other.retire("changed")
        # After a fallback the next worker avoids the cause, so there is no back-off and the queue is kept.
        if worker.retired or worker.falls_back:
            return
        loading, lost = worker.loaded_at is None, failure.diagnosis == "node_lost"
        queue.lost_replicas += lost
        if lost and not loading:
            return
        queue.backoff = queue.backoff.after_failure(
            self._clock.now(), loading, self._settings.crash_cooldown_s
        )
        queue.last_failure = failure.error
        if loading and not lost and not queue.serving:
            queue.fail_waiting(failure.error)


def _what_a_plan_reads(model: Model) -> Hashable:
    spec = deepcopy(model.spec)
    for field in ("name", "config_path", "prompt", "sampling"):
        spec.ClearField(field)
    settings = spec.SerializeToString(deterministic=True)
    return settings, tuple(model.files), model.max_context, model.sources.get("parallel")


def _log_loaded(worker: Worker, now: float) -> None:
    name, placement = worker.model.name, worker.loaded.placement
    seconds = now - worker.started_at
    log.info("Loaded %r on %s in %.2f s", name, gpu.device_name(placement), seconds)
    for warning in views.warnings(worker.snapshot()):
        log.warning("Model %r: %s", name, warning)


def _crash_loop(queue: ModelQueue, left_s: float) -> YardError:
    last = queue.last_failure
    assert last
    return YardError(
        "model_load_failed",
        f"Model {queue.model.name!r} is in a crash loop: it failed {queue.backoff.failures} times in a row, "
        f"and will not start for {math.ceil(left_s)} s unless its config or weights change. {last.cause}",
        last.remedy,
        retry_after_s=math.ceil(left_s),
    )
