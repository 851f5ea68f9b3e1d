"""The gateway's connection to a Ray cluster, and the latest list of its nodes."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from typing import Any

from gateway.errors import YardError
from gateway.fleet.launch.ray.gpus import ask_card_bytes
from gateway.fleet.launch.ray.threads import run_in_daemon_thread
from gateway.units import format_bytes

REFRESH_S = 5.0
# Only chunks of weights pass through the object store.
OBJECT_STORE_BYTES = 128 * 1024**2

log = logging.getLogger(__name__)


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        # The resources of each living node that offers CPUs, by its id. A head with none gets no workers.
        self.nodes: dict[str, dict[str, float]] = {}
        # The memory of the smallest card of each of those that has GPUs; 0 if it is not known.
        self.card_bytes: dict[str, int] = {}
        self._attempt: Future[None] | None = None
        self._closed = threading.Event()

    async def ready(self) -> None:
        """Join the cluster, unless that is done or under way. A failure is tried again by the next call."""
        if self._attempt is None or (self._attempt.done() and self._attempt.exception()):
            self._attempt = run_in_daemon_thread(self._connect)
        await asyncio.wrap_future(self._attempt)

    def close(self) -> None:
        self._closed.set()

    def _connect(self) -> None:
        try:
            ray = self._join()
            self._refresh(ray)
        except Exception as error:
            raise not_joined(self.address, error) from error
        log.info("Joined the Ray cluster at %s; %d nodes can run workers", self.address, len(self.nodes))
        run_in_daemon_thread(lambda: self._keep_refreshing(ray))

    def _keep_refreshing(self, ray: Any) -> None:
        while not self._closed.wait(REFRESH_S):
            try:
                self._refresh(ray)
            except Exception as error:
                log.warning("The Ray cluster did not list its nodes: %s", error)

    def _join(self) -> Any:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Left alone, Ray starts a cluster of its own when it has none, and takes over SIGTERM.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        import ray

        # Importing this on the event loop would pause every stream.
        import gateway.fleet.launch.ray.remote  # noqa: F401

        ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True)
        return ray

    def _refresh(self, ray: Any) -> None:
        usable = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        for node_id in usable.keys() - self.nodes.keys():
            if warning := object_store_warning(usable[node_id]):
                log.warning("%s", warning)
        with_gpus = [node_id for node_id, node in usable.items() if node["Resources"].get("GPU")]
        known = {node_id: self.card_bytes.get(node_id, 0) for node_id in with_gpus}
        unasked = [node_id for node_id in with_gpus if node_id not in self.card_bytes]
        self.card_bytes, self.nodes = known, {node_id: node["Resources"] for node_id, node in usable.items()}
        if unasked:
            self.card_bytes = known | ask_card_bytes(ray, unasked)


def object_store_warning(node: dict[str, Any]) -> str | None:
    """By default Ray gives its object store 30% of a node's memory, and places no worker in that."""
    store_bytes = int(node["Resources"].get("object_store_memory", 0))
    if store_bytes <= 4 * OBJECT_STORE_BYTES:
        return None
    return (
        f"Ray keeps {format_bytes(store_bytes)} of the memory of {node['NodeManagerAddress']} for its object "
        "store, which models cannot use. Unless other programs need it, start that node with "
        f"`ray start --object-store-memory={OBJECT_STORE_BYTES}`"
    )


def not_joined(address: str, error: Exception) -> YardError:
    cause = f"The Ray cluster at {address} could not be joined: {' '.join(str(error).split())}"
    if str(error).startswith("Version mismatch"):
        remedy = (
            "Install the same Ray and Python on every machine. Ray compares even Python's patch version: if "
            "only that differs, set RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor for `ray start` and for "
            "this server"
        )
        return YardError("model_load_failed", cause, remedy)
    remedy = "Check RAY_ADDRESS, RAY_AUTH_TOKEN, and that this machine has joined with `ray start`"
    return YardError("model_load_failed", cause, remedy, retryable=True)
