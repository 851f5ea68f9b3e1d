"""An external backend that we start. It and its worker live and die together."""

import ctypes
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from backends.errors import WorkerError

# Starts the last line of the log, where the gateway's diagnosis looks for it.
LAST_WORDS = "The external backend "
STOP_GRACE_S = 2

log = logging.getLogger(__name__)


def end_worker(words: str, status: int) -> NoReturn:
    """End as the backend did, so that the crash report has its signal (a negative status) or exit code."""
    log.error("\n%s%s", LAST_WORDS, words)
    if status < 0:
        # Neither a core file nor a stack of this process would say anything.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).signal(-status, None)
        os.kill(os.getpid(), -status)
        threading.Event().wait(STOP_GRACE_S)
    os._exit(abs(status))


class Program:
    """Its output joins the worker's log."""

    def __init__(self, path: Path) -> None:
        if not (path.is_file() and os.access(path, os.X_OK)):
            problem = "is not an executable file" if path.exists() else "does not exist"
            raise WorkerError(
                "model_load_failed",
                f"The external backend {path} {problem}",
                "Make it one (`chmod +x`), or correct EXTERNAL_GRPC_BACKENDS",
            )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self._path, self._stopping = path.absolute(), False
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._keep, args=(started,), name="program", daemon=True).start()
        self._process = started.result()

    def stop(self) -> None:
        self._stopping = True
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_GRACE_S)
        self._process.kill()

    def _keep(self, started: "Future[subprocess.Popen[bytes]]") -> None:
        """Linux ties the program to the thread that starts it, so this one stays."""
        pdeathsig = [sys.executable, "-I", "-S", str(Path(__file__).with_name("pdeathsig.py"))]
        try:
            process = subprocess.Popen(
                [*pdeathsig, str(self._path), "--addr", self.address],
                cwd=self._path.parent,
                stdin=subprocess.DEVNULL,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        status = process.wait()
        if not self._stopping:
            names = {-number: f"died of {number.name}" for number in signal.Signals}
            end_worker(f"{self._path} {names.get(status, f'exited with code {status}')}", status)
