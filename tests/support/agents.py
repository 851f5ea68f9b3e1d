"""The real coding agents at pinned versions, and a place to run them that has no route out."""

import shutil
import subprocess

from filelock import FileLock

from benchmarks.cluster import network
from gateway.agents import AGENTS
from tests.support import needs
from tests.support.weights import CACHE

VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5"}
# Words that run a command with loopback alone, and end all that it started when it ends.
OFFLINE = (
    *("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
)


def can_run():
    return bool(shutil.which("npm")) and network.is_possible()


def installed(name):
    """The folder that holds the agent's command. The first call installs it from npm."""
    needs.DOWNLOAD.claim()
    package, version = AGENTS[name].npm_package, VERSIONS[name]
    target = CACHE / "agents" / f"{package.rpartition('/')[2]}-{version}"
    partial = target.with_name(f"{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            install = [
                "npm",
                "install",
                "--prefix",
                partial,
                "--no-audit",
                "--no-fund",
                f"{package}@{version}",
            ]
            subprocess.run(install, check=True, timeout=900)
            partial.rename(target)
    return target / "node_modules" / ".bin"
