"""A worker process on this machine. A Ray node runs the same class, so its reports are the same."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from backends.markers import LISTENING, NATIVE_STACK, SECRET_VARIABLE
from gateway import machine
from gateway.environment import child_environment
from gateway.fleet.fallback import optional_paths
from gateway.fleet.fallback.build_id import build_id
from gateway.fleet.launch import output
from gateway.fleet.launch.folder import WorkerFolder
from gateway.fleet.launch.launcher import Exit, Inspection, Usage

# A process that has met a fatal signal may hang while it writes its stacks.
STACK_DUMP_S = 2.0
STACKS_PAUSE_S = 0.15
# Children that left the group, or that nobody reaps, must not hold up the report.
CHILDREN_WAIT_S = 2.0

log = logging.getLogger(__name__)


class ChildProcess:
    """Implements `Process`. It listens on a private Unix socket, or on `host` behind `secret`."""

    # The kernel's count of out-of-memory kills that earlier workers account for.
    _oom_kills_explained = 0

    def __init__(self, entry: str, name: str, host: str = "", secret: str = "") -> None:
        self.node = socket.gethostname()
        self.secret = secret
        self.build_id = build_id()
        self._name = name
        self._tail = output.Tail()
        # These are noted as the output arrives, since the tail may have lost those lines by the end.
        self._optional_paths: set[str] = set()
        self._fatal_signal: str | None = None
        self._oom_kills_before = machine.oom_kills() or 0
        self._address: Future[str | None] = Future()
        self._exit: Future[Exit] = Future()
        # Running futures cannot be cancelled by a waiter that gives up.
        self._address.set_running_or_notify_cancel()
        self._exit.set_running_or_notify_cancel()
        self._folder = WorkerFolder()
        try:
            self._child = self._spawn(entry, f"{host}:0" if host else f"unix:{self._folder.path}/socket")
        except OSError:
            self._folder.remove()
            raise
        self.pid = self._child.pid
        with suppress(OSError):
            # When memory runs out, the kernel should kill a worker, so that the gateway can report it.
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")
        self._reader = threading.Thread(target=self._read, args=(self._child.stdout,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._reap, daemon=True).start()

    async def address(self) -> str | None:
        return await asyncio.wrap_future(self._address)

    async def wait(self) -> Exit:
        return await asyncio.wrap_future(self._exit)

    async def stop(self, grace_s: float) -> None:
        if grace_s > 0:
            self._signal_group(signal.SIGTERM)
            self._signal_group(signal.SIGCONT)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), grace_s)
        self._signal_group(signal.SIGKILL)
        await self.wait()

    async def usage(self) -> Usage:
        read_bytes = 0
        with suppress(psutil.Error, AttributeError):
            read_bytes = psutil.Process(self.pid).io_counters().read_bytes
        return Usage(self.resident_bytes(), read_bytes)

    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0

    async def inspect(self) -> Inspection:
        inspection = await asyncio.to_thread(_inspect_process, self.pid)
        # Before it listens, the worker may have no handler for the signal.
        if self._address.done():
            self._child.send_signal(signal.SIGUSR1)
            self._child.send_signal(signal.SIGCONT)
            await self._wait_for_stacks()
        return inspection

    async def _wait_for_stacks(self) -> None:
        """The dump is complete when the output has stopped after a native stack."""
        deadline, seen = time.monotonic() + STACK_DUMP_S, ""
        while time.monotonic() < deadline:
            await asyncio.sleep(STACKS_PAUSE_S)
            before, seen = seen, self._tail.text()
            if seen == before and NATIVE_STACK in seen:
                return

    def _spawn(self, entry: str, listen: str) -> subprocess.Popen[bytes]:
        environment = child_environment(os.environ) | ({SECRET_VARIABLE: self.secret} if self.secret else {})
        read_end, self._stdin_pipe = os.pipe()
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "backends.worker", "--backend", entry, "--listen", listen],
                stdin=read_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._folder.path,
                env=environment,
                start_new_session=True,
            )
            _kill_group_on_close(read_end, child.pid)
        except OSError:
            os.close(self._stdin_pipe)
            raise
        finally:
            os.close(read_end)
        return child

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while raw := pipe.readline(output.MAX_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip()
                if line.startswith(LISTENING) and not self._address.done():
                    self._address.set_result(line.removeprefix(LISTENING))
                    continue
                self._tail.add(line)
                self._optional_paths.update(optional_paths.announced_by(line))
                log.debug("%s[%d]: %s", self._name, self.pid, line)
                if not self._fatal_signal and (name := output.fatal_signal(line)):
                    self._fatal_signal = name
                    timer = threading.Timer(STACK_DUMP_S, self._signal_group, [signal.SIGKILL])
                    timer.daemon = True
                    timer.start()

    def _reap(self) -> None:
        code = self._child.wait()
        last_signal = _signal_name(-code) if code < 0 else None
        name = self._fatal_signal or last_signal
        oom_killed = name == "SIGKILL" and self._explains_an_oom_kill()
        os.close(self._stdin_pipe)
        _end_group(self.pid)
        self._reader.join(CHILDREN_WAIT_S)
        self._folder.remove()
        if not self._address.done():
            self._address.set_result(None)
        used = tuple(sorted(self._optional_paths))
        ended = Exit(name, None if name else code, self._tail.text(), oom_killed, optional_paths=used)
        self._exit.set_result(replace(ended, stacks_cut_short=self._fatal_signal not in (None, last_signal)))

    def _explains_an_oom_kill(self) -> bool:
        known = max(self._oom_kills_before, ChildProcess._oom_kills_explained)
        if (machine.oom_kills() or 0) <= known:
            return False
        ChildProcess._oom_kills_explained = known + 1
        return True

    def _signal_group(self, number: int) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)


def _inspect_process(pid: int) -> Inspection:
    libraries: set[str] = set()
    suspended = False
    with suppress(psutil.Error, AttributeError):
        process = psutil.Process(pid)
        suspended = process.status() == psutil.STATUS_STOPPED
        libraries = {os.path.basename(area.path) for area in process.memory_maps() if ".so" in area.path}
    return Inspection(tuple(sorted(libraries)), suspended)


def _kill_group_on_close(read_end: int, group: int) -> None:
    """Have Linux kill the group when the pipe's write end closes. That works on a frozen worker too."""
    if hasattr(fcntl, "F_SETSIG"):
        # Where this fails, the worker still watches the pipe itself.
        with suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def _end_group(group: int) -> None:
    """Kill whatever the worker started, and wait until it is gone."""
    deadline = time.monotonic() + CHILDREN_WAIT_S
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(group, signal.SIGKILL)
            # As a container's first process, the gateway inherits the orphans.
            with suppress(ChildProcessError):
                os.waitpid(-group, os.WNOHANG)
            time.sleep(0.005)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
