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
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import NoReturn

from backends.errors import WorkerError

# Starts the last line of the log, where the gateway's diagnosis looks for it.
LAST_WORDS = "The external backend "
STOP_GRACE_S = 2
OUTPUT_GRACE_S = 0.5
EXIT_UNAVAILABLE = 69
# Time for a dead program's exit status to arrive, which says more than a broken connection.
EXIT_PATIENCE_S = 2
HIDDEN = "(hidden)"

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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


class Program:
    """Its output joins the worker's log, with `secret` blanked out. `setting` is the one that names it."""

    def __init__(
        self,
        path: Path,
        arguments: Sequence[str],
        setting: str,
        environment: Mapping[str, str] | None = None,
        secret: str = "",
    ) -> None:
        if not (path.is_file() and os.access(path, os.X_OK)):
            problem = "is not an executable file" if path.exists() else "does not exist"
            raise WorkerError(
                "model_load_failed",
                f"The external backend {path} {problem}",
                f"Make it one (`chmod +x`), or correct {setting}",
            )
        self._arguments, self._environment, self._secret = arguments, environment or {}, secret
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
                [*pdeathsig, str(self._path), *self._arguments],
                cwd=self._path.parent,
                env={**os.environ, **self._environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        copier = threading.Thread(target=self._copy, args=(process.stdout,), name="output", daemon=True)
        copier.start()
        status = process.wait()
        if not self._stopping:
            # A child of the program may keep the pipe open.
            copier.join(OUTPUT_GRACE_S)
            names = {-number: f"died of {number.name}" for number in signal.Signals}
            end_worker(f"{self._path} {names.get(status, f'exited with code {status}')}", status)

    def _copy(self, output: BufferedReader) -> None:
        secret, held = self._secret.encode(), b""
        while data := output.read1():
            text = (held + data).replace(secret, HIDDEN.encode()) if secret else data
            # An unfinished line may end in the first part of the secret.
            cut = max(text.rfind(b"\n") + 1, len(text) - len(secret))
            held = text[cut:]
            os.write(2, text[:cut])
        os.write(2, held)
