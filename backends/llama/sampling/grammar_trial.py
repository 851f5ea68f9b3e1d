"""Tries each new grammar in a child process, which can be killed, before the worker compiles it.

llguidance's compiler cannot be interrupted, its own limits bound neither time nor memory, and it aborts the
process when an allocation fails.
"""

import json
import selectors
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil

from backends.errors import WorkerError
from backends.prompt.budget import check_cancelled

COMPILE_TIMEOUT_S: Final = 1.5
MAX_COMPILE_BYTES: Final = 128 << 20
# The default is too few for an object with some hundreds of optional properties.
MAX_ROW_ITEMS: Final = 30_000
# A process that has grown by more than this is not kept for the next grammar.
_REUSED_BYTES: Final = 16 << 20
_POLL_S: Final = 0.01
# The limit on CPU time does not end a process that gets none.
_PATIENCE_S: Final = 60
_PROGRAM: Final = Path(__file__).with_name("grammar_trial_process.py")


class TooCostly(Exception):
    """Its text says which limit the grammar passed."""


class _Process:
    def __init__(self, vocabulary_size: int) -> None:
        arguments = map(str, (_PROGRAM, vocabulary_size, MAX_ROW_ITEMS, COMPILE_TIMEOUT_S))
        self._child = psutil.Popen(
            [sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.close = weakref.finalize(self, _end, self._child)
        self._idle_bytes: int | None = None

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def compile(self, grammar: str) -> int:
        """Returns the memory that it took."""
        if self._idle_bytes is None:
            self._wait()
            self._idle_bytes = self._child.memory_info().rss
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(grammar).encode() + b"\n")
            self._child.stdin.flush()
        self._wait()
        return self._grown_bytes()

    def _grown_bytes(self) -> int:
        grown = 0
        with suppress(psutil.NoSuchProcess):
            grown = 0 if self._idle_bytes is None else self._child.memory_info().rss - self._idle_bytes
        if grown > MAX_COMPILE_BYTES:
            raise TooCostly(f"it needs more than {MAX_COMPILE_BYTES >> 20} MiB of memory")
        return max(0, grown)

    def _wait(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        with selectors.PollSelector() as selector:
            selector.register(self._child.stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_S):
                check_cancelled()
                self._grown_bytes()
                if time.monotonic() > deadline:
                    raise _failure(f"did not answer in {_PATIENCE_S} s")
        if self._child.stdout.readline():
            return
        status = int(self._child.wait() or 0)
        if status == -signal.SIGPROF:
            raise TooCostly(f"it takes more than {COMPILE_TIMEOUT_S:g} s")
        if self._idle_bytes is not None and -status in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS):
            raise TooCostly("the compiler ran out of memory or of stack")
        raise _failure(f"ended with status {status}")


def _end(child: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        child.kill()
    # Leaving the block closes the pipes and reaps the process.
    with suppress(BrokenPipeError), child:
        pass


def _failure(what: str) -> WorkerError:
    cause = f"The process that compiles grammars {what}"
    return WorkerError("internal_error", cause, "Send the request again, and check the machine's free memory")


class GrammarTrials:
    """Any thread may use it. It keeps one process ready, and starts more for trials that overlap."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self._lock = threading.Lock()
        self._spare: _Process | None = _Process(vocabulary_size)

    def run(self, grammar: str) -> int:
        """The memory that the grammar needs, at most. Raises TooCostly. A wrong grammar is not an error."""
        with self._lock:
            process, self._spare = self._spare, None
        if process is None or not process.is_alive:
            process = _Process(self._vocabulary_size)
        size_bytes = MAX_COMPILE_BYTES
        try:
            size_bytes = process.compile(grammar)
        finally:
            if size_bytes > _REUSED_BYTES:
                process.close()
            with self._lock:
                if self._spare is None:
                    self._spare = process if process.is_alive else _Process(self._vocabulary_size)
        return size_bytes
