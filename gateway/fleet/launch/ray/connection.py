"""The gateway's connection to a Ray cluster, and the latest list of its nodes."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from typing import Any

from gateway.errors import YardError
from gateway.fleet.launch.ray.threads import run_in_daemon_thread

REFRESH_S = 5.0

log = logging.getLogger(__name__)


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        # The resources of each living node that offers CPUs, by its id. A head with none gets no workers.
        self.nodes: dict[str, dict[str, float]] = {}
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
            cause = f"The Ray cluster at {self.address} could not be joined: {error}"
            remedy = "Check RAY_ADDRESS, RAY_AUTH_TOKEN, and that this machine has joined with `ray start`"
            raise YardError("model_load_failed", cause, remedy, retryable=True) from error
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
        living = (node for node in ray.nodes() if node["Alive"])
        self.nodes = {node["NodeID"]: node["Resources"] for node in living if node["Resources"].get("CPU")}
