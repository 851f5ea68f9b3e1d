"""Several hosts on one Linux machine: namespaces on a bridge that has no route out.

Left alone, Ray may use the machine's own address and probe cloud metadata hosts. Here it can do neither.
"""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Final

import psutil

SUBNET: Final = "10.77.0"
# `ip` is in sbin on some systems, which a plain user's PATH leaves out.
PATH: Final = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_NEW_NETWORK: Final = ("unshare", "--user", "--map-root-user", "--net")
_NEW_HOST: Final = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
# Holds the namespaces until its input closes, which the death of its owner does too.
_HOLD: Final = ("sh", "-c", "echo held; while read -r _; do :; done")


def is_possible() -> bool:
    try:
        probe = [*_NEW_NETWORK, *_NEW_HOST, "ip", "link", "add", "probe", "type", "veth"]
        return subprocess.run(probe, env={"PATH": PATH}, capture_output=True).returncode == 0
    except OSError:
        return False


class _Namespaces:
    _kinds: Sequence[str]

    def __init__(self, command: Sequence[str]) -> None:
        self._holder = subprocess.Popen([*command, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise RuntimeError(f"`{' '.join(command)}` failed; this needs Linux with user namespaces")
        self.pid = self._holder.pid

    @property
    def entry(self) -> list[str]:
        """The words that put a command inside."""
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", *self._kinds]

    def run(self, *command: str) -> str:
        done = subprocess.run(
            [*self.entry, *command], env={"PATH": PATH}, capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise RuntimeError(f"`{' '.join(command)}` failed: {done.stderr}")
        return done.stdout

    def close(self) -> None:
        if self._holder.returncode is None:
            self._holder.communicate(timeout=60)


class Network(_Namespaces):
    """The bridge, which has an address of its own. Each host is plugged into it."""

    _kinds = ("--user", "--net")
    address = f"{SUBNET}.1"

    def __init__(self) -> None:
        super().__init__(_NEW_NETWORK)
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "switch")


class Host(_Namespaces):
    """Has processes and mounts of its own, and they all end when it closes. Host 1 is the bridge itself."""

    _kinds = ("--user", "--net", "--mount", "--pid")

    def __init__(self, network: Network, number: int) -> None:
        self.address = f"{SUBNET}.{number}"
        self._network, self._cable = network, f"cable{number}"
        self._started: list[subprocess.Popen[bytes]] = []
        is_bridge = self.address == network.address
        super().__init__([*network.entry, *_NEW_HOST, *([] if is_bridge else ["--net"])])
        self.pid = psutil.Process(self.pid).children()[0].pid
        if not is_bridge:
            self._plug_in()
        if "default" in self.run("ip", "route"):
            raise RuntimeError(f"{self.address} has a route out")

    def _plug_in(self) -> None:
        far_end = ("peer", "name", "eth0", "netns", str(self.pid))
        self._network.run("ip", "link", "add", self._cable, "type", "veth", *far_end)
        self._network.run("ip", "link", "set", self._cable, "master", "switch", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            self.run("ip", "link", "set", link, "up")

    def unplug(self) -> None:
        """Its peers hear nothing more from it, not even that their connections have ended."""
        self._network.run("ip", "link", "set", self._cable, "down")

    def cover(self, folder: Path) -> None:
        """Give it an empty folder of its own in place of this one."""
        self.run("mount", "-t", "tmpfs", "tmpfs", str(folder))

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes]) -> None:
        words, quiet = [*self.entry, *command], subprocess.DEVNULL
        self._started.append(subprocess.Popen(words, env=environment, stdin=quiet, stdout=log, stderr=log))

    @property
    def is_running(self) -> bool:
        return all(process.poll() is None for process in self._started)

    def close(self) -> None:
        super().close()
        for process in self._started:
            process.wait(60)
