"""A frozen copy of a worker's state, which the admin routes show and which is safe to read in any thread."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.fleet.fallback.store import Fallback
from gateway.fleet.lifecycle import State
from gateway.fleet.memory.estimate import Estimate

FileStamps = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class InFlight:
    """What a worker was doing when it failed."""

    phase: str = "loading"
    requests: tuple[dict[str, Any], ...] = ()
    # The text of its current and recent requests, which its crash report must not repeat.
    # It is made as it is read, which can be done once.
    texts: Iterable[str] = ()


@dataclass(frozen=True)
class WorkerSnapshot:
    model: Model
    spec: pb.ModelSpec
    estimate: Estimate
    state: State
    is_retired: bool
    has_loaded: bool
    load_phase: str
    load_fraction: float
    loaded: pb.Loaded
    placement: dict[str, Any]
    status: pb.Status
    fallbacks: tuple[Fallback, ...]
    # What it does once it has loaded: idle, prefill, decode, or a phase that its backend names.
    activity: str
    active_requests: int
    slots: int
    # None if it is never unloaded for being idle.
    keep_alive_s: float | None
    # Infinite unless it is idle and has a keep-alive time.
    expires_in_s: float
    # These three are None until it has a process.
    pid: int | None
    node: str | None
    build_id: str | None
    memory_bytes: int
    # The model's files as they were when the worker started.
    file_stamps: FileStamps
    at_failure: InFlight

    def files_changed(self) -> bool:
        return stamp_files(self.model.files) != self.file_stamps


def stamp_files(files: Iterable[Path]) -> FileStamps:
    """The size and modification time of each file that exists."""
    stamps = []
    for path in files:
        with suppress(OSError):
            stat = path.stat()
            stamps.append((stat.st_size, stat.st_mtime_ns))
    return tuple(stamps)
