"""A worker's share of a GPU. Ray counts GPUs but not their memory, so each node is asked for that."""

import logging
import math
import os
from collections.abc import Iterable
from typing import Any

from backends.llama.fit import MARGIN_BYTES
from gateway import machine

ASK_TIMEOUT_S = 20.0

log = logging.getLogger(__name__)


def gpu_share(worker_bytes: int, card_bytes: Iterable[int]) -> float:
    """The fraction of a GPU to reserve. Ray may choose any card, so it is a fraction of the smallest."""
    smallest = min(card_bytes, default=0)
    if not smallest:
        return 1
    return min(1, math.ceil(100 * (worker_bytes + MARGIN_BYTES) / smallest) / 100)


def ask_card_bytes(ray: Any, node_ids: list[str]) -> dict[str, int]:
    """The memory of each node's smallest card, or 0 where it is not known. Blocks."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # The task changes its environment, so its process is not used again.
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_smallest_card_bytes)
    answers = {
        node_id: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, False)).remote()
        for node_id in node_ids
    }
    ray.wait(list(answers.values()), num_returns=len(answers), timeout=ASK_TIMEOUT_S)
    sizes = {}
    for node_id, answer in answers.items():
        try:
            sizes[node_id] = ray.get(answer, timeout=1)
        except ray.exceptions.RayError as error:
            log.warning("A node did not give its GPUs' memory, so workers reserve whole GPUs: %s", error)
            ray.cancel(answer, force=True)
            sizes[node_id] = 0
    return sizes


def _smallest_card_bytes() -> int:
    # Ray may hide the GPUs from a task that reserves none.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return min((gpu.total_bytes for gpu in machine.gpus()), default=0)
