"""The Ray actor that runs one worker on a node. Tokens never pass through it."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ray

from backends.protocol import worker_pb2 as pb
from gateway import machine
from gateway.fleet.launch.folder import remove_abandoned
from gateway.fleet.launch.launcher import Exit, Inspection, Usage
from gateway.fleet.launch.process import ChildProcess
from gateway.fleet.launch.ray.store import FileStamp, IncomingFile, Store, move_paths
from gateway.settings import Settings


@dataclass(frozen=True)
class Started:
    pid: int
    node: str
    node_id: str
    secret: str
    build_id: str
    # The spec as this node runs it, serialized.
    spec: bytes


class WorkerActor:
    """If it or its node dies, the pipe to the worker's standard input closes, and the worker ends too."""

    def __init__(self) -> None:
        own = os.environ.get("LLAMAYARD_STATE_PATH") or os.environ.get("STATE_PATH")
        self._state_path = Path(own).absolute() if own else Settings().state_path
        self._store = Store(self._state_path)
        self._incoming: IncomingFile | None = None
        remove_abandoned()

    async def shares(self, stamps: Sequence[FileStamp]) -> list[bool]:
        return [stamp.is_here() for stamp in stamps]

    async def wants(self, digest: str, size_bytes: int) -> bool:
        """If true, the file's bytes must follow through `receive`, and then an empty chunk."""
        self._incoming = await asyncio.to_thread(self._store.open, digest, size_bytes)
        return self._incoming is not None

    async def receive(self, chunk: bytes) -> None:
        assert self._incoming
        if chunk:
            await asyncio.to_thread(self._incoming.write, chunk)
        else:
            await asyncio.to_thread(self._incoming.finish)

    async def start(
        self, entry: str, spec_bytes: bytes, digests: dict[str, str], own_threads: bool
    ) -> Started:
        spec, moved = pb.ModelSpec.FromString(spec_bytes), self._store.arrange(digests)
        move_paths(spec, moved)
        source, _, name = entry.rpartition(":")
        if spec.llama.saved_cache.directory:
            spec.llama.saved_cache.directory = str(self._state_path / "prompt-cache")
        node_id = ray.get_runtime_context().get_node_id()
        node = next(each for each in ray.nodes() if each["NodeID"] == node_id)  # type: ignore[no-untyped-call]
        host = node["NodeManagerAddress"]
        if own_threads:
            spec.threads = max(1, min(machine.cpu_threads(), int(node["Resources"]["CPU"])))
        secret = secrets.token_urlsafe(32)
        listen = f"[{host}]" if ":" in host else host
        self._process = ChildProcess(f"{moved.get(source, source)}:{name}", spec.name, listen, secret)
        return Started(
            self._process.pid, host, node_id, secret, self._process.build_id, spec.SerializeToString()
        )

    async def address(self) -> str | None:
        return await self._process.address()

    async def wait(self) -> Exit:
        return await self._process.wait()

    async def stop(self, grace_s: float) -> None:
        await self._process.stop(grace_s)

    async def usage(self) -> Usage:
        return await self._process.usage()

    async def inspect(self) -> Inspection:
        return await self._process.inspect()
