"""Measures the free memory, and plans a new worker's size and the evictions that it needs."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from gateway.errors import YardError
from gateway.fleet.launch.launcher import Launcher
from gateway.fleet.memory import gpu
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


def plan(
    queue: ModelQueue, queues: Sequence[ModelQueue], launcher: Launcher, max_models: int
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
    in_ram = residents(_ram_bytes if launcher.local else lambda _: 0)
    gpu_free = gpu.free_gpu_bytes(queue.model.spec) if launcher.local else None
    on_gpu = residents(lambda worker: gpu.gpu_bytes(worker.loaded.placement))
    free = launcher.memory().free_bytes + (gpu_free or 0)
    if launcher.local:
        free += _shared_bytes(queue, workers) - sum(map(_unclaimed_bytes, workers))
    capacity = free + sum(resident.size_bytes for resident in in_ram if resident.status != "pinned")

    fitter = _fitter_for(queue)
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
    if gpu_free is not None and not victims:
        victims = _gpu_victims(queue, minimal, gpu_free, on_gpu)
    # A larger context or KV pool evicts nothing, and must not push layers off the GPU.
    room, held = (free, in_ram) if gpu_free is None else (gpu_free, on_gpu)
    evicted = {victim.id for victim in victims}
    room += sum(each.size_bytes for each in held if each.id in evicted)
    leaving = [each for each in held if each.status == "stopping" or each.model == queue.model.name]
    freeing = sum(each.size_bytes for each in leaving if each.id not in evicted)
    fitted = fitter.with_larger_pool(fitter.with_larger_context(minimal, room, freeing), room)
    # The prompt cache in RAM fills up later, and must not then take the worker past the memory limit.
    saved = fitted.spec.llama.saved_cache
    if saved.ram_bytes:
        saved.ram_bytes = min(saved.ram_bytes, int(max(0, free - fitted.estimate.total_bytes) * SPARE_SHARE))
    return AdmissionPlan(fitted, [workers[victim.id] for victim in victims])


def _fitter_for(queue: ModelQueue) -> MemoryFitter:
    """A replica gets the context of the first worker, since a request may go to either."""
    if not queue.serving or not queue.fitter.context_is_default:
        return queue.fitter
    spec = deepcopy(queue.fitter.spec)
    spec.llama.context_size = queue.serving[0].context_size
    return replace(queue.fitter, spec=spec, context_is_default=False)


def _gpu_victims(
    queue: ModelQueue, minimal: FittedSpec, gpu_free: int, on_gpu: list[Resident]
) -> tuple[Resident, ...]:
    """Evict idle models if all layers of this one then fit on the GPU. Otherwise some run on the CPU."""
    need = minimal.estimate.total_bytes - minimal.estimate.process_bytes
    movable = [resident for resident in on_gpu if resident.status in ("stopping", "idle")]
    return plan_eviction(queue.model.name, need, gpu_free, 0, movable).victims


def _status(worker: Worker, wanted: set[Worker]) -> Status:
    if worker.state == "stopping":
        return "stopping"
    if worker.model.pinned and not worker.retired:
        return "pinned"
    return "busy" if worker.requests or worker in wanted else "idle"


def _ram_bytes(worker: Worker) -> int:
    """The memory that stopping this worker would free."""
    resident = worker.process.resident_bytes() if worker.process else 0
    return resident + _unclaimed_bytes(worker) + gpu.gpu_bytes(worker.loaded.placement)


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
