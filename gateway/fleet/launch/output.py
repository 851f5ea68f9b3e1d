"""A worker's output: a bounded tail of it, and the stack dumps inside it."""

import re
import signal
import threading
from collections import deque
from dataclasses import dataclass

from backends.markers import CPU_LACKS, FAULTING_FRAME, NATIVE_STACK, PYTHON_STACKS_AGAIN, SIGNAL_SENDER

MAX_LINE_BYTES = 1000
# This is enough for the lines that are shown, followed by two dumps of every thread's stack.
KEPT_LINES = 2500
SHOWN_LINES = 60

# The line that faulthandler writes for each fatal signal.
_FATAL = {
    "Fatal Python error: Segmentation fault": "SIGSEGV",
    "Fatal Python error: Illegal instruction": "SIGILL",
    "Fatal Python error: Bus error": "SIGBUS",
    "Fatal Python error: Aborted": "SIGABRT",
    "Fatal Python error: Floating point exception": "SIGFPE",
    "Fatal Python error: Floating-point exception": "SIGFPE",
}
# An exception's traceback has a comma after the number, and stays in the log.
_PYTHON_FRAME = re.compile(
    r'(Current thread|Thread) 0x[0-9a-f]+|  File ".*", line [\d?]+ in |  <no Python frame>'
)
_PYTHON_HANDLER_FRAME = re.compile(r'  File ".*/backends/faults\.py", ')
# A native stack frame, as glibc or macOS writes it.
_NATIVE_FRAME = re.compile(r".*\[0x[0-9a-f]+\]$|\d+ +\S+ +0x[0-9a-f]{16} ")
# The handler's own frames lie between its call out through libffi and libffi's call to it.
_HANDLER_FRAMES = re.compile(r"(.*/libffi.*\n)+((?!.*/libffi).*\n)+(.*/libffi.*\n)+")


@dataclass(frozen=True)
class Sections:
    log_tail: str
    python_stack: str
    native_stack: str
    # What the process said of its fatal signal.
    origin: str


class Tail:
    """The last lines. One thread adds them, and any may read."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._lock = threading.Lock()

    def add(self, line: str) -> None:
        with self._lock:
            self._lines.append(line)

    def text(self) -> str:
        with self._lock:
            return "\n".join(self._lines)


def fatal_signal(line: str) -> str | None:
    # The dump may begin in the middle of a line that native code or another dump left open.
    return _FATAL.get(line[line.rfind("Fatal Python error") :])


def ending_signal(status: int, output: str) -> str | None:
    """The first fatal signal counts: writing the stacks can bring on another."""
    if status >= 0:
        return None
    names = {-number: number.name for number in signal.Signals}
    return next(filter(None, map(fatal_signal, output.splitlines())), names.get(status, f"signal {-status}"))


def split(output: str) -> Sections:
    log: list[str] = []
    native: list[str] = []
    origin: list[str] = []
    dumps: list[list[str]] = [[]]
    for line in output.splitlines():
        if line == PYTHON_STACKS_AGAIN:
            dumps.append([])
        elif native and line.startswith((SIGNAL_SENDER, FAULTING_FRAME, CPU_LACKS)):
            origin.append(line)
        elif _PYTHON_FRAME.match(line):
            if not _PYTHON_HANDLER_FRAME.match(line):
                dumps[-1].append(line)
        elif line.startswith(NATIVE_STACK) or (native and _NATIVE_FRAME.match(line)):
            native.append(line)
        elif line.strip() and not line.startswith("Extension modules: "):
            log.append(line)
    threads = re.split(f"(?={NATIVE_STACK})", "\n".join(native))
    frames = "".join(_HANDLER_FRAMES.sub("", thread, count=1) for thread in threads)
    # The last dump is the reliable one. There is only the first if native code never released the GIL.
    python = next(filter(None, reversed(dumps)), [])
    return Sections("\n".join(log[-SHOWN_LINES:]), "\n".join(python), frames, "\n".join(origin))
