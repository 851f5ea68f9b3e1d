"""Looks into a stuck process from outside, with py-spy or gdb where they are installed."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

from gateway.fleet.launcher import Inspection

# A debugger can hang as the worker did, and clients are waiting for the report.
TOOL_TIMEOUT_S = 5
MAX_STACK_CHARS = 32_000

_PY_SPY = ("py-spy", "dump", "--native", "--pid")
# No symbol files, downloads or scripts: they are slow. No arguments: they may hold a prompt.
_GDB = (
    *("gdb", "-nx", "-batch", "-readnever"),
    *("-iex", "set auto-load off", "-iex", "set debuginfod enabled off"),
    *("-iex", "set print frame-arguments none", "-iex", "set print thread-events off"),
    *("-ex", "thread apply all -ascending bt 24", "-p"),
)


def inspect(pid: int) -> Inspection:
    """Blocks for a few seconds at most."""
    libraries: set[str] = set()
    suspended = False
    with suppress(psutil.Error, AttributeError):
        process = psutil.Process(pid)
        suspended = process.status() == psutil.STATUS_STOPPED
        libraries = {os.path.basename(area.path) for area in process.memory_maps() if ".so" in area.path}
    # py-spy waits for a suspended process to answer; gdb does not.
    stack = ("" if suspended else _run(_PY_SPY, pid)) or _run(_GDB, pid)
    return Inspection(stack[:MAX_STACK_CHARS], tuple(sorted(libraries)), suspended)


def _run(command: tuple[str, ...], pid: int) -> str:
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if not (program := shutil.which(command[0], path=folders)):
        return ""
    try:
        done = subprocess.run(
            [program, *command[1:], str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TOOL_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
