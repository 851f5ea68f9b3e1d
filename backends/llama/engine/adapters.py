"""LoRA adapters for each request. One step has one set of scales, so different sets take turns."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from backends.llama.cache.eviction import VARIANT_SEPARATOR
from backends.prompt.refusals import invalid
from backends.protocol import worker_pb2 as pb

# A scale for each of the model's adapters, or None for the scales in its config.
Scales: TypeAlias = tuple[float, ...] | None

# A change of scales makes llama.cpp plan its graphs again, so a set keeps the engine for this long.
TURN_S = 0.2


def requested_scales(lora: Sequence[pb.AdapterScale], adapters: Sequence[pb.Adapter]) -> Scales:
    if not lora:
        return None
    scales = [0.0] * len(adapters)
    for index, entry in enumerate(lora):
        if entry.id >= len(scales):
            cause = f"The model has no adapter with the id {entry.id}; its config lists {len(scales)}"
            raise invalid(cause, "Take an id from GET /lora-adapters", param=f"lora[{index}].id")
        # Minus zero would be spelt differently in the cache's scope.
        scales[entry.id] = entry.scale or 0.0
    return None if scales == [adapter.scale for adapter in adapters] else tuple(scales)


def cache_scope(scope: str, scales: Scales) -> str:
    """Cached state holds only for the scales that computed it. The cache's identity covers the config's."""
    return scope if scales is None else f"{scope}{VARIANT_SEPARATOR}lora{scales}"


class AdapterRotation:
    """Round robin among the sets of scales that have a sequence to run."""

    def __init__(self) -> None:
        # The first has the turn.
        self._queue: list[Scales] = []
        self._turn_ends_at = 0.0

    @property
    def others_wait(self) -> bool:
        return len(self._queue) > 1

    def choose(self, wanted: Iterable[Scales], now: float) -> Scales:
        """`wanted` must not be empty. A new set joins the end of the queue."""
        sets, current = dict.fromkeys(wanted), self._queue[:1]
        queue = [scales for scales in dict.fromkeys((*self._queue, *sets)) if scales in sets]
        if queue[:1] == current and now >= self._turn_ends_at:
            queue.append(queue.pop(0))
        if queue[:1] != current:
            self._turn_ends_at = now + TURN_S
        self._queue = queue
        return queue[0]
