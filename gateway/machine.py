"""What this process may really use: the container's CPU quota and memory, and the visible GPUs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from backends.instructions import cpu_flags as cpu_flags
from gateway.nvidia import Gpu, GpuProblem, probe_gpus

ROOT = Path("/")


@dataclass(frozen=True, slots=True)
class Memory:
    total_bytes: int
    # Page cache that the kernel would give back counts as free.
    free_bytes: int


def cpu_threads(root: Path = ROOT) -> int:
    """How many threads can run at once. More would busy-wait for each other, tens of times slower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = cpu_quota(root)
    return max(1, cores if quota is None else min(cores, int(quota)))


def cpu_quota(root: Path = ROOT) -> float | None:
    """The tightest quota of this cgroup and its parents, in CPUs; None when there is none."""
    quotas = []
    for folder in _cgroups("cpu", root):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory(root: Path = ROOT, worker_pids: Iterable[int] = ()) -> Memory:
    """The machine's memory, narrowed by the limit of this cgroup and of each parent."""
    host = {name: kib * 1024 for name, kib in _table(root / "proc/meminfo").items()}
    by_workers = sum(_table(root / f"proc/{pid}/status").get("RssFile", 0) * 1024 for pid in worker_pids)
    if "MemAvailable" in host:
        mapped = _mapped_file_bytes(host.get("Mapped", 0), host.get("Shmem", 0), by_workers)
        total, free = host["MemTotal"], host["MemAvailable"] - mapped
    else:
        virtual = psutil.virtual_memory()
        total, free = virtual.total, virtual.available
    host_total = total
    for folder in _cgroups("memory", root):
        limit = _number(folder / "memory.max", folder / "memory.limit_in_bytes")
        if limit is None or limit >= host_total:
            continue
        used = _number(folder / "memory.current", folder / "memory.usage_in_bytes") or 0
        used -= _reclaimable_bytes(_table(folder / "memory.stat"), by_workers)
        total, free = min(total, limit), min(free, limit - max(0, used))
    return Memory(total, max(0, free))


def _mapped_file_bytes(mapped: int, shared: int, by_workers: int) -> int:
    """The kernel's mapped pages include shared memory, which it never counted as available.

    It does not say how much of the shared memory is mapped. A full tmpfs would hide the weights, so what
    the workers map is the least.
    """
    return min(mapped, max(mapped - shared, by_workers))


def _reclaimable_bytes(stat: dict[str, int], by_workers: int) -> int:
    """Page cache that no process maps. Mapped weights are page cache too, but a model needs them resident."""

    def count(*names: str) -> int:
        return next((stat[name] for name in names if name in stat), 0)

    cache = count("total_inactive_file", "inactive_file") + count("total_active_file", "active_file")
    mapped = count("total_mapped_file", "mapped_file", "file_mapped")
    return max(0, cache - _mapped_file_bytes(mapped, count("total_shmem", "shmem"), by_workers))


def oom_kills(root: Path = ROOT) -> int | None:
    """How many processes the kernel has killed for memory; None where it does not say."""
    files = [
        folder / name
        for folder in _cgroups("memory", root)
        for name in ("memory.events", "memory.oom_control")
    ]
    for file in [*files, root / "proc/vmstat"]:
        if (count := _table(file).get("oom_kill")) is not None:
            return count
    return None


def gpus() -> list[Gpu]:
    """The NVIDIA devices that a worker would see."""
    return probe_gpus()[0]


def gpu_problem() -> GpuProblem | None:
    """None when there is an NVIDIA device."""
    return probe_gpus()[1]


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folder and its parents, innermost first, under version 1 or 2."""
    mount, own = root / "sys/fs/cgroup", ""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            mount, own = mount / controller, path
            break
        if not controllers:
            own = path
    # A container sees its own cgroup at the mount point, whatever the path says, so that is included.
    parts = [part for part in own.split("/") if part not in ("", "..")]
    for depth in range(len(parts), -1, -1):
        yield mount.joinpath(*parts[:depth])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(*paths: Path) -> int | None:
    return next((int(text) for path in paths if (text := _read(path)).isdecimal()), None)


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
