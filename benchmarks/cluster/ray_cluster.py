"""A Ray head and its nodes, each on a host of a closed network."""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Final, Self

from benchmarks.cluster.network import PATH, Host, Network
from benchmarks.harness import wait_for

ADDRESS: Final = f"{Network.address}:6379"
_RAY_SETTINGS: Final = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Else Ray runs its actors, and so the workers, at a lower priority than a local worker has.
    "RAY_worker_niceness": "0",
    # Spare Python processes and a watch on memory would only take CPU from what is measured.
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # A very busy machine starts a node slowly.
    "RAY_raylet_start_wait_time_s": "240",
    "RAY_agent_register_timeout_ms": "240000",
}
# Ray's least. No object of ours is larger than a chunk of weights.
_OBJECT_STORE_BYTES: Final = 80 * 1024**2


class RayCluster:
    """The head runs no workers. As a context manager, it runs for the block."""

    def __init__(self, cpus_per_node: int = 1, memory_per_node_bytes: int = 4 * 1024**3) -> None:
        self._resources = (f"--num-cpus={cpus_per_node}", f"--memory={memory_per_node_bytes}")
        self.environment = _RAY_SETTINGS | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._cleanup = ExitStack()
        self.nodes: list[Host] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            # Ray puts sockets here, whose paths must be short.
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")))
            # Nodes see all of this machine's files but those in here.
            self.unshared = self.folder / "models" / "unshared"
            self.unshared.mkdir(parents=True)
            self.network = Network()
            cleanup.callback(self.network.close)
            head = Host(self.network, 1)
            cleanup.callback(head.close)
            flags = ("--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats")
            self._start_ray(head, *flags, "--no-monitor", f"--temp-dir={self.folder / 'ray'}")
            self._wait_for_ray(head)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add_nodes(self, count: int, *flags: str, **variables: str) -> list[Host]:
        """`flags` and `variables` are for each node's `ray start`."""
        added = []
        for _ in range(count):
            node = Host(self.network, len(self.nodes) + 2)
            self._cleanup.callback(node.close)
            node.cover(self.unshared)
            node.cover(self.folder / "ray")
            self._start_ray(node, f"--address={ADDRESS}", *self._resources, *flags, **variables)
            self.nodes.append(node)
            added.append(node)
        for node in added:
            self._wait_for_ray(node)
        return added

    def node(self, address: str) -> Host:
        return next(node for node in self.nodes if node.address == address)

    def state_path(self, node: Host) -> Path:
        return self.folder / f"state-{node.address}"

    @property
    def gateway_command(self) -> list[str]:
        """Stands for `llamayard serve` on the head's host. It needs `environment`, and LLAMAYARD_ADDRESS."""
        return [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("netns_gateway.py")),
            str(self.network.pid),
        ]

    def _start_ray(self, host: Host, *flags: str, **variables: str) -> None:
        ray = (
            sys.executable,
            "-P",
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--include-log-monitor=false",
        )
        own = (f"--node-ip-address={host.address}", f"--object-store-memory={_OBJECT_STORE_BYTES}")
        environment = {"PATH": PATH, "HOME": str(self.folder), "STATE_PATH": str(self.state_path(host))}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        environment |= variables
        with self._log(host).open("wb") as log:
            host.start([*ray, *own, *flags], environment | self.environment | {"PYTHONUNBUFFERED": "1"}, log)

    def _wait_for_ray(self, host: Host) -> None:
        def has_started() -> bool:
            text = self._log(host).read_text(errors="replace")
            if not host.is_running:
                raise RuntimeError(f"Ray did not start on {host.address}:\n{text[-4000:]}")
            return "Ray runtime started" in text

        wait_for(has_started, f"Ray to start on {host.address}")

    def _log(self, host: Host) -> Path:
        return self.folder / f"{host.address}.log"
