"""Starts workers on a Ray cluster. Ray chooses the node, and accounts for its memory and GPUs."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from backends.protocol import worker_pb2 as pb
from gateway import machine
from gateway.errors import YardError
from gateway.fleet.launch.launcher import ClusterWait, Launch, Process
from gateway.fleet.launch.preflight import missing_extra
from gateway.fleet.launch.ray.connection import Connection
from gateway.fleet.launch.ray.gpus import gpu_share
from gateway.fleet.launch.ray.threads import run_in_daemon_thread
from gateway.fleet.launch.ray.transfer import FileSender
from gateway.settings import Settings

if TYPE_CHECKING:
    from gateway.fleet.launch.ray.remote import RemoteProcess

# The gateway starts serving even if the cluster has not answered by then.
JOIN_WAIT_S = 15.0
# Models are mostly idle, so they share a node's cores, as on one machine.
CPU_SHARE = 0.1
# An actor that has not started by then counts as having no node, whatever the cluster's totals say.
PLACEMENT_WAIT_S = 20.0
PLACEMENT_TRIES = 3

log = logging.getLogger(__name__)


class RayLauncher:
    local = False

    def __init__(self, settings: Settings) -> None:
        if error := missing_extra("ray", "RAY_ADDRESS"):
            raise error
        self._connection = Connection(settings.ray_address)
        self._sender = FileSender()
        self._running: dict[RemoteProcess, str] = {}
        # Nodes that lost an actor, though Ray may still count them as alive.
        self._suspect_nodes: set[str] = set()

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self._connection.ready(), JOIN_WAIT_S)
        except TimeoutError:
            log.warning(
                "The Ray cluster at %s has not answered yet; check RAY_ADDRESS", self._connection.address
            )
        except YardError as error:
            log.warning("%s", error)

    async def aclose(self) -> None:
        self._connection.close()

    def memory(self) -> machine.Memory:
        """The largest node's memory. While there is no node, assume one like this machine."""
        largest = int(max((node.get("memory", 0) for node in self._connection.nodes.values()), default=0))
        return machine.Memory(largest, largest) if largest else machine.memory()

    async def launch(self, launch: Launch) -> tuple[Process, pb.ModelSpec]:
        launch.progress(ClusterWait.JOINING, 0)
        await self._connection.ready()
        from ray.exceptions import RayActorError, RayError

        try:
            for _ in range(PLACEMENT_TRIES - 1):
                # Ray goes on placing actors on a lost node until it has missed enough heartbeats.
                with suppress(RayActorError):
                    return await self._launch_once(launch)
            return await self._launch_once(launch)
        except (RayError, OSError) as error:
            raise _not_started(launch, error) from error

    async def _launch_once(self, launch: Launch) -> tuple[Process, pb.ModelSpec]:
        import ray

        from gateway.fleet.launch.ray.actor import WorkerActor
        from gateway.fleet.launch.ray.remote import RemoteProcess

        launch.progress("placing", 0)
        create = ray.remote(WorkerActor).options(**self._options(launch)).remote
        actor: Any = await asyncio.wrap_future(run_in_daemon_thread(create))
        try:
            await self._wait_until_placed(actor, launch)
            digests = await self._sender.send_missing(actor, launch)
            spec = launch.spec.SerializeToString()
            started = await actor.start.remote(launch.entry, spec, digests, launch.threads_are_default)
        except BaseException:
            run_in_daemon_thread(lambda: ray.kill(actor))
            raise
        process = RemoteProcess(actor, started)
        self._running[process] = launch.spec.name
        self._suspect_nodes.discard(process.node_id)
        process.ended.add_done_callback(lambda _: self._on_end(process))
        return process, pb.ModelSpec.FromString(started.spec)

    def _on_end(self, process: RemoteProcess) -> None:
        del self._running[process]
        if process.ended.result().node_lost:
            self._suspect_nodes = (self._suspect_nodes | {process.node_id}) & self._connection.nodes.keys()

    def _options(self, launch: Launch) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeLabelSchedulingStrategy, NotIn

        # Replicas go to different nodes where possible, so that one lost node does not take them all.
        taken = {each.node_id for each, name in self._running.items() if name == launch.spec.name}
        can_keep_apart = self._connection.nodes.keys() - taken - self._suspect_nodes
        strategy: object = "SPREAD"
        if avoided := self._suspect_nodes | taken if can_keep_apart else self._suspect_nodes:
            elsewhere = NotIn(*avoided)  # type: ignore[no-untyped-call]
            strategy = NodeLabelSchedulingStrategy(hard={}, soft={"ray.io/node-id": elsewhere})
        return {
            "num_cpus": CPU_SHARE,
            "num_gpus": self._gpus(launch),
            "memory": launch.memory_bytes,
            "scheduling_strategy": strategy,
        }

    def _gpus(self, launch: Launch) -> float:
        spec = launch.spec
        declined = spec.llama.HasField("gpu_layers") and spec.llama.gpu_layers == 0
        if spec.backend not in ("llama", "diffusion") or declined:
            return 0
        most = max((node.get("GPU", 0) for node in self._connection.nodes.values()), default=0)
        cards = int(min(most, len(spec.llama.tensor_split) or 1))
        # Ray takes a fraction only of a single GPU.
        return gpu_share(launch.memory_bytes, self._connection.card_bytes.values()) if cards == 1 else cards

    async def _wait_until_placed(self, actor: Any, launch: Launch) -> None:
        import ray

        needs = {"CPU": CPU_SHARE, "GPU": self._gpus(launch), "memory": launch.memory_bytes}
        placed = asyncio.wrap_future(actor.shares.remote([]).future())
        began, shortfalls = time.monotonic(), 0
        try:
            while not (await asyncio.wait([placed], timeout=1))[0]:
                free = await asyncio.wrap_future(run_in_daemon_thread(ray.available_resources))
                shortfalls += any(free.get(name, 0) < amount for name, amount in needs.items())
                # The totals lag, and an actor that is starting has taken its share of them already.
                if shortfalls > 3 or time.monotonic() - began > PLACEMENT_WAIT_S:
                    launch.progress(ClusterWait.UNPLACED, 0)
            placed.result()
        finally:
            placed.cancel()
        launch.progress("placed", 0)


def _not_started(launch: Launch, error: Exception) -> YardError:
    detail = (str(getattr(error, "cause", None) or error).strip().splitlines() or [repr(error)])[-1]
    return YardError(
        "model_load_failed",
        f"The cluster could not start a worker for {launch.spec.name!r}: {detail}",
        "Check that every node has this version of llamayard, and free disk space under its STATE_PATH; "
        "then send the request again",
        retryable=True,
    )
