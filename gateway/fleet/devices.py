"""Each device's memory, and how much of it each model holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Final

from backends.llama.device import Device
from gateway.fleet.memory.gpu import gpu_bytes
from gateway.fleet.snapshot import WorkerSnapshot
from gateway.machine import Memory

RAM: Final = "RAM"


def describe(
    workers: Iterable[WorkerSnapshot], ram: Memory | None, gpus: Sequence[Device]
) -> list[dict[str, Any]]:
    """`ram` is None on a cluster, whose nodes report what the workers hold but not their own sizes."""
    sizes: dict[tuple[str | None, str], Memory | Device] = {(None, RAM): ram} if ram else {}
    sizes |= {(None, gpu.name): gpu for gpu in gpus if ram}
    held = defaultdict(Counter[str], {place: Counter[str]() for place in sizes})
    for worker in workers:
        if worker.pid is None:
            continue
        node, placement = None if ram else worker.node, worker.loaded.placement
        held[node, RAM][worker.model.name] += worker.memory_bytes
        for name in (device.name for device in placement.devices if device.name != "CPU"):
            if size_bytes := gpu_bytes(placement, [name]):
                held[node, name][worker.model.name] += size_bytes
    return [_row(*place, sizes.get(place), models) for place, models in held.items()]


def _row(node: str | None, name: str, size: Memory | Device | None, models: Counter[str]) -> dict[str, Any]:
    return {
        "name": name,
        "node": node,
        "total_bytes": size.total_bytes if size else None,
        "free_bytes": size.free_bytes if size else None,
        "shares_ram": isinstance(size, Device) and size.shares_ram,
        "models": [{"model": model, "memory_bytes": models[model]} for model in sorted(models)],
    }
