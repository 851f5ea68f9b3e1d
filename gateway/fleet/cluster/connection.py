"""The gateway's membership of a Ray cluster, and what it last heard about the nodes."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from typing import Any

from gateway.errors import YardError

REFRESH_S = 5.0

log = logging.getLogger(__name__)


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        # The resources of each living node that offers CPUs. A head with none gets no workers.
        self.nodes: list[dict[str, float]] = []
        self._attempt: Future[None] | None = None
        self._closed = threading.Event()

    async def ready(self) -> None:
        """Join the cluster, unless that is done or under way. A failure is tried again by the next call."""
        if self._attempt is None or (self._attempt.done() and self._attempt.exception()):
            self._attempt = Future()
            self._attempt.set_running_or_notify_cancel()
            # Ray retries for minutes and cannot be interrupted, so it must not hold up the gateway's exit.
            threading.Thread(target=self._run, args=(self._attempt,), name="ray", daemon=True).start()
        await asyncio.wrap_future(self._attempt)

    def close(self) -> None:
        self._closed.set()

    def _run(self, attempt: Future[None]) -> None:
        try:
            ray = self._join()
            self._refresh(ray)
        except Exception as error:
            cause = f"The Ray cluster at {self.address} could not be joined: {error}"
            remedy = "Check RAY_ADDRESS, and that this machine has joined the cluster with `ray start`"
            attempt.set_exception(YardError("model_load_failed", cause, remedy))
            return
        log.info("Joined the Ray cluster at %s; %d nodes can run workers", self.address, len(self.nodes))
        attempt.set_result(None)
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
        import gateway.fleet.cluster.remote  # noqa: F401

        ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True)
        return ray

    def _refresh(self, ray: Any) -> None:
        self.nodes = [
            node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
