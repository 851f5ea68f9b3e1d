"""Where workers run. One launcher starts them on this machine, another on a Ray cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Protocol, Self

from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.machine import Memory


class ClusterWait(Enum):
    """What holds up a launch on a cluster. The value is the load phase that users see."""

    JOINING = "joining the cluster"
    # No node has enough free memory or GPUs.
    UNPLACED = "waiting for a node"


# Takes a phase, and the fraction of it that is done.
Progress = Callable[[str | ClusterWait, float], None]


@dataclass(frozen=True)
class Launch:
    entry: str
    spec: pb.ModelSpec
    files: tuple[Path, ...]
    memory_bytes: int
    # The number of threads was not configured, so the launcher may adapt it to the worker's machine.
    threads_are_default: bool
    replicas: int
    progress: Progress

    @classmethod
    def of(cls, model: Model, spec: pb.ModelSpec, memory_bytes: int, progress: Progress) -> Self:
        return cls(
            model.entry, spec, model.files, memory_bytes, model.threads_are_default, model.replicas, progress
        )


@dataclass(frozen=True)
class Exit:
    signal: str | None = None
    code: int | None = None
    # The worker's last output, stack dumps included.
    log: str = ""
    oom_killed: bool = False
    node_lost: bool = False
    # The optional CPU paths that it had begun to use.
    optional_paths: tuple[str, ...] = ()
    # It hung or crashed again while it wrote its stacks, so they may lack who sent its signal.
    stacks_cut_short: bool = False


@dataclass(frozen=True)
class Usage:
    resident_bytes: int = 0
    read_bytes: int = 0


@dataclass(frozen=True)
class Inspection:
    """What a stuck process shows from outside."""

    libraries: tuple[str, ...] = ()
    # Suspended by a signal such as SIGSTOP.
    suspended: bool = False


class Process(Protocol):
    """A started worker. No method raises, whatever has become of the process or its node."""

    pid: int
    node: str
    # The token that every call must carry. It is empty where a private folder protects the socket.
    secret: str
    # Identifies the build of llama.cpp and the CPU of its machine.
    build_id: str

    async def address(self) -> str | None:
        """Wait until it listens. None if it ended first."""

    async def wait(self) -> Exit:
        """Wait until it and all its children are gone."""

    async def stop(self, grace_s: float) -> None:
        """Ask it to end, kill it after the grace time, and wait."""

    async def usage(self) -> Usage: ...

    def resident_bytes(self) -> int:
        """The latest figure that can be had without waiting."""

    async def inspect(self) -> Inspection:
        """Also makes it write its stacks to its log, which wakes a suspended process."""


class Launcher(Protocol):
    # Workers share the gateway's machine, so the fleet must divide its memory among them.
    local: bool

    async def start(self) -> None: ...

    async def launch(self, launch: Launch) -> tuple[Process, pb.ModelSpec]:
        """Start a worker, and give the spec as its machine needs it. Raises YardError."""

    def memory(self) -> Memory:
        """The most memory that one new worker could have."""

    async def aclose(self) -> None: ...
