"""Decides whether a new worker fits, and which workers to evict for it. This is a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["stopping", "idle", "busy", "pinned"]
# The order of eviction. A pinned worker is never evicted.
_ORDER = ("stopping", "idle", "busy")


@dataclass(frozen=True, slots=True)
class Resident:
    id: int
    model: str
    size_bytes: int
    status: Status
    last_used_at: float


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    """With neither victims nor a shortage, the worker may start now."""

    victims: tuple[Resident, ...] = ()
    shortage: Literal["memory", "max_models"] | None = None


def plan_eviction(
    model: str, need_bytes: int, free_bytes: int, max_models: int, residents: Sequence[Resident]
) -> EvictionPlan:
    """Choose as few victims as will do: idle before busy, and the least recently used first."""

    def shortage(gone: Sequence[Resident]) -> Literal["memory", "max_models"] | None:
        others = {resident.model for resident in residents if resident not in gone} - {model}
        if need_bytes > free_bytes + sum(resident.size_bytes for resident in gone):
            return "memory"
        return "max_models" if 0 < max_models <= len(others) else None

    victims = sorted(
        (resident for resident in residents if resident.status != "pinned"),
        key=lambda resident: (_ORDER.index(resident.status), resident.last_used_at),
    )
    if lacking := shortage(victims):
        return EvictionPlan(shortage=lacking)
    # Going from the last choice to the first, keep each worker whose eviction is not needed.
    for candidate in reversed(victims.copy()):
        rest = [victim for victim in victims if victim is not candidate]
        if not shortage(rest):
            victims = rest
    return EvictionPlan(tuple(victims))
