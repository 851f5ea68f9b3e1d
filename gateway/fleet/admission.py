"""Measures the free memory, and plans a new worker's size and the evictions that it needs."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from backends.llama.device import Device
from backends.llama.fit import MARGIN_BYTES
from gateway.errors import YardError
from gateway.fleet.launch.launcher import Launcher
from gateway.fleet.memory import gpu, gpu_fit
from gateway.fleet.memory.estimate import is_mapped
from gateway.fleet.memory.eviction import Resident, Status, plan_eviction
from gateway.fleet.memory.fit import SPARE_SHARE, FittedSpec, MemoryFitter
from gateway.fleet.model_queue import ModelQueue
from gateway.fleet.worker import Worker
from gateway.units import format_bytes


@dataclass(frozen=True)
class AdmissionPlan:
    """The worker may start with this spec once the victims have been evicted."""

    fitted: FittedSpec
    victims: list[Worker]
    # With the memory that will be free by then.
    gpus: list[Device]


def plan(
    queue: ModelQueue,
    queues: Sequence[ModelQueue],
    launcher: Launcher,
    max_models: int,
    gpus: Sequence[Device],
) -> AdmissionPlan:
    """Raises YardError if the model would not fit even with every unpinned model evicted."""
    workers = [worker for each in queues for worker in each.workers]
    wanted = {worker for each in queues if each.waiting for worker in each.serving}

    def residents(size: Callable[[Worker], int]) -> list[Resident]:
        return [
            Resident(index, worker.model.name, size(worker), _status(worker, wanted), worker.last_used_at)
            for index, worker in enumerate(workers)
        ]

    # Ray accounts for its nodes' memory itself, so on a cluster only the number of models is planned.
    cards = gpu_fit.cards_for(queue.model.spec, gpus)
    discrete = {card.name: card.free_bytes for card in cards if not card.shares_ram}
    in_ram = residents(lambda worker: _ram_bytes(worker, discrete) if launcher.local else 0)
    on_gpu = residents(lambda worker: gpu.gpu_bytes(worker.loaded.placement, [card.name for card in cards]))
    gpu_free = sum(card.free_bytes for card in cards)
    free = launcher.memory().free_bytes + sum(discrete.values())
    if launcher.local:
        free += _shared_bytes(queue, workers) - sum(map(_unclaimed_bytes, workers))
    capacity = free + sum(resident.size_bytes for resident in in_ram if resident.status != "pinned")

    movable_on_gpu = sum(each.size_bytes for each in on_gpu if each.status != "pinned")
    fitter = _fitter_for(queue).with_affordable_parallel(gpu_free + movable_on_gpu if gpu_free else capacity)
    minimal = fitter.minimal(capacity)
    eviction = plan_eviction(queue.model.name, minimal.estimate.total_bytes, free, max_models, in_ram)
    if eviction.shortage == "memory":
        raise _too_large(queue, minimal, capacity)
    if eviction.shortage == "max_models":
        raise YardError(
            "model_load_failed",
            f"Model {queue.model.name!r} cannot be loaded: MAX_LOADED_MODELS is {max_models}, "
            "and every loaded model is pinned",
            "Raise MAX_LOADED_MODELS, or remove `pinned` from another model's config",
        )
    victims = eviction.victims
    if cards:
        victims += _gpu_victims(queue, minimal, cards, on_gpu, {victim.id for victim in victims})
    # A larger context or KV pool evicts nothing.
    cache_on_gpu = bool(cards) and not minimal.spec.llama.no_kv_offload
    room, held = (min(gpu_free, free), on_gpu) if cache_on_gpu else (free - sum(discrete.values()), in_ram)
    evicted = {victim.id for victim in victims}
    room += sum(each.size_bytes for each in held if each.id in evicted)
    leaving = [each for each in held if each.status == "stopping" or each.model == queue.model.name]
    freeing = sum(each.size_bytes for each in leaving if each.id not in evicted)
    if cache_on_gpu and discrete:
        fitted = fitter.ceiling(minimal, room + freeing)
    else:
        fitted = fitter.with_larger_pool(fitter.with_larger_context(minimal, room, freeing), room)
    if fitter.shape:
        fitted.spec.llama.fit_context = fitter.context_is_default
        fitted.spec.llama.fit_kv_pool = not fitter.spec.llama.kv_pool
    # The prompt cache in RAM fills up later, and must not then take the worker past the memory limit.
    saved = fitted.spec.llama.saved_cache
    # It can use what the victims leave, but not what is spare on a GPU.
    free = min(free, launcher.memory().free_bytes + fitted.estimate.total_bytes)
    free += sum(each.size_bytes for each in in_ram if each in eviction.victims)
    if saved.ram_bytes:
        saved.ram_bytes = min(saved.ram_bytes, int(max(0, free - fitted.estimate.total_bytes) * SPARE_SHARE))
    gone = [workers[victim.id] for victim in victims]
    return AdmissionPlan(fitted, gone, [_without(each, gone) for each in gpus])


def _without(card: Device, workers: Sequence[Worker]) -> Device:
    freed = sum(gpu.gpu_bytes(worker.loaded.placement, [card.name]) for worker in workers)
    return replace(card, free_bytes=card.free_bytes + freed)


def _fitter_for(queue: ModelQueue) -> MemoryFitter:
    """A replica gets the context of the first worker, since a request may go to either."""
    if not queue.serving or not queue.fitter.context_is_default:
        return queue.fitter
    spec = deepcopy(queue.fitter.spec)
    spec.llama.context_size = queue.serving[0].context_size
    return replace(queue.fitter, spec=spec, context_is_default=False)


def _gpu_victims(
    queue: ModelQueue, minimal: FittedSpec, cards: list[Device], on_gpu: list[Resident], evicted: set[int]
) -> tuple[Resident, ...]:
    """As few idle models as let this one give up nothing, or else all that are on its GPUs."""
    free = sum(card.free_bytes - min(MARGIN_BYTES, card.total_bytes) for card in cards)
    free += sum(each.size_bytes for each in on_gpu if each.id in evicted)
    movable = [
        each
        for each in on_gpu
        if each.size_bytes and each.status in ("stopping", "idle") and each.id not in evicted
    ]
    eviction = plan_eviction(
        queue.model.name, gpu_fit.wanted_bytes(queue.model, minimal.spec), free, 0, movable
    )
    return tuple(movable) if eviction.shortage else eviction.victims


def _status(worker: Worker, wanted: set[Worker]) -> Status:
    if worker.state == "stopping":
        return "stopping"
    if worker.model.pinned and not worker.retired:
        return "pinned"
    return "busy" if worker.requests or worker in wanted else "idle"


def _ram_bytes(worker: Worker, gpus: Collection[str]) -> int:
    """The memory that stopping this worker would free."""
    resident = worker.process.resident_bytes() if worker.process else 0
    return resident + _unclaimed_bytes(worker) + gpu.gpu_bytes(worker.loaded.placement, gpus)


def _unclaimed_bytes(worker: Worker) -> int:
    """Memory that still looks free, though a load under way will take it."""
    if worker.state != "loading":
        return 0
    return max(0, worker.estimate.total_bytes - (worker.process.resident_bytes() if worker.process else 0))


def _shared_bytes(queue: ModelQueue, workers: list[Worker]) -> int:
    """Replicas that map the same weights hold one copy of them."""
    mapped = queue.fitter.shape is not None and is_mapped(queue.model.spec.llama)
    return queue.fitter.weights_bytes if mapped and any(worker in workers for worker in queue.serving) else 0


def _too_large(queue: ModelQueue, minimal: FittedSpec, capacity_bytes: int) -> YardError:
    estimate, tokens = minimal.estimate, max(minimal.spec.llama.context_size, minimal.spec.llama.kv_pool)
    parts = f"{format_bytes(estimate.weights_bytes)} of weights"
    if estimate.kv_bytes:
        parts += f", {format_bytes(estimate.kv_bytes)} of KV cache for {tokens} tokens"
    return YardError(
        "model_load_failed",
        f"Model {queue.model.name!r} needs {format_bytes(estimate.total_bytes)} of memory ({parts}), "
        f"but at most {format_bytes(max(0, capacity_bytes))} is available",
        f"Lower context_size or kv_pool in {queue.model.path or 'a config for it'}, use smaller weights, "
        "or give the server more memory",
    )
