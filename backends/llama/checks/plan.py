"""Prints as JSON how the ModelSpec on standard input would be placed, and loads no weights.

Arguments such as GPU0=12884901888 name cards and their bytes, to plan for in place of this machine's.
"""

import json
import sys
from typing import Any

from backends.errors import WorkerError
from backends.llama import fit, offload
from backends.llama.native import dry_run_gpu, gpus
from backends.protocol import worker_pb2 as pb


def describe(spec: pb.ModelSpec, cards: dict[str, int]) -> dict[str, Any]:
    found = [dry_run_gpu.add(name, size) for name, size in cards.items()] or gpus.available()
    result, network = offload.plan_offload(spec, found), offload.network_of(spec)
    plan = result.plan
    needed = offload.bytes_needed(spec, plan)
    layers = dict(plan.split) | {"CPU": network.layers - plan.gpu_layers}
    free = {gpu.name: gpu.free_bytes for gpu in found}
    main = result.main_device or "CPU"
    return {
        "context_size": plan.context_size,
        "kv_pool": plan.kv_pool,
        "n_cpu_moe": plan.n_cpu_moe,
        "gpu_layers": plan.gpu_layers,
        "total_layers": network.layers,
        "devices": [
            {
                "name": name,
                "layers": layers.get(name, 0),
                "bytes": needed.get(name, 0) + (network.companion_bytes if name == main else 0),
                "free_bytes": free.get(name),
            }
            for name in (*free, "CPU")
        ],
        "margin_bytes": fit.MARGIN_BYTES,
        "given_up": [{"key": each.key, "wanted": each.wanted, "got": each.got} for each in result.given_up],
        "reason": result.reason,
    }


def main() -> None:
    spec = pb.ModelSpec.FromString(sys.stdin.buffer.read())
    cards = {name: int(size) for name, _, size in (word.partition("=") for word in sys.argv[1:])}
    try:
        answer = describe(spec, cards)
    except WorkerError as error:
        answer = {"refusal": (error.cause, error.remedy)}
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
