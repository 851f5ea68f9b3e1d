"""What a worker's fit will need and decide, foreseen from the weights' header in place of a dry run."""

from collections.abc import Sequence

from backends.errors import WorkerError
from backends.llama import fit
from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from backends.sequences import sequence_ids
from gateway.catalog import Model
from gateway.fleet.memory.estimate import Shape, estimate, shape_of, weights_bytes


def cards_for(spec: pb.ModelSpec, gpus: Sequence[Device]) -> list[Device]:
    """Empty if the model will use no GPU, or if its worker will refuse its choice of one."""
    if spec.backend != "llama" or fit.declines_gpu(spec.llama):
        return []
    try:
        return fit.usable(spec, gpus)
    except WorkerError:
        return []


def wanted_bytes(model: Model, spec: pb.ModelSpec) -> int:
    """The GPU memory with which the worker would give up nothing."""
    if (shape := shape_of(model)) is None:
        return weights_bytes(model)
    return _gpu_bytes(model, shape, spec, fit.wanted_plan(spec.llama, _network(shape)))


def expected_context(model: Model, spec: pb.ModelSpec, gpus: Sequence[Device]) -> int:
    """Raises WorkerError if the worker would refuse the load."""
    if (shape := shape_of(model)) is None or not cards_for(spec, gpus):
        return spec.llama.context_size

    def measure(plan: fit.Plan) -> dict[str, int]:
        total = _gpu_bytes(model, shape, spec, plan)
        return {name: total * layers // plan.gpu_layers for name, layers in plan.split}

    return fit.fit(spec, _network(shape), gpus, measure).plan.context_size


def _network(shape: Shape) -> fit.Network:
    return fit.Network(min(int(shape.number("block_count")), 4096) + 1, shape.number("expert_count") > 0)


def _gpu_bytes(model: Model, shape: Shape, spec: pb.ModelSpec, plan: fit.Plan) -> int:
    parts, layers = estimate(shape, weights_bytes(model), plan.apply(spec)), _network(shape).layers
    inner = shape.number("expert_feed_forward_length") or shape.number("feed_forward_length")
    expert_parameters = 3 * shape.number("expert_count") * shape.number("embedding_length") * inner
    parameters = model.facts.parameter_count if model.facts else 0
    layer_experts = min(1 / max(1, layers - 1), expert_parameters / max(1, parameters)) * parts.weights_bytes
    dense = parts.weights_bytes - layer_experts * (layers - 1)
    cache = 0 if spec.llama.no_kv_offload else parts.kv_bytes
    with_experts = max(0, min(plan.gpu_layers - 1, layers - 1 - plan.n_cpu_moe))
    # llama.cpp reserves a list of the pool's rows for each id. In RAM, the unused part of that costs nothing.
    ids = sequence_ids(spec.parallel, stateful=shape.cache_costs(spec.llama).sequence_bytes > 0)
    compute = parts.compute_bytes + 4 * ids * plan.kv_pool
    return int((dense + cache) * plan.gpu_layers / layers + layer_experts * with_experts + compute)
