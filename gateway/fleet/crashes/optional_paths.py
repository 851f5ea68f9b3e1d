"""The faster CPU paths that llama.cpp can do without, and which of them a crash points to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from gateway.fleet.crashes.diagnosis import NativeFault

# The signals of a bad instruction or address. An abort is a check that failed, and says its own cause.
_SIGNALS: Final = ("SIGILL", "SIGSEGV", "SIGBUS")
# Frames that do not tell whose work it was: those of no file, and of the C and OpenMP runtimes.
_UNTELLING: Final = re.compile(r"^\+|\blib(c|pthread|g?omp)[.-]")


@dataclass(frozen=True)
class OptionalPath:
    title: str
    # A line that the worker writes before it first uses the path.
    sign: re.Pattern[str]
    # Part of the name of the library that holds its code.
    library: str
    cost: str
    cure: str


# Each name is a YAML key, and an optional bool of LlamaSpec that is on unless it is false.
PATHS: Final = {
    "repack": OptionalPath(
        title="weight repacking",
        sign=re.compile(r" (AMX|CPU_(REPACK|KLEIDIAI|RISCV64_\w+)) model buffer size"),
        library="ggml-cpu",
        cost="Prompts are slower, by up to 2.5 times on a CPU with AMX",
        cure="Build with `make install`, or install the wheels of `make dist`; "
        "both use the right compiler flags",
    ),
}


def announced_by(line: str) -> list[str]:
    """The paths that this line of a worker's output shows to be in use."""
    return [name for name, path in PATHS.items() if path.sign.search(line)]


def suspects(fault: NativeFault, in_use: Iterable[str]) -> list[str]:
    """The paths that may have caused the fault. Only a stack that leads elsewhere clears one."""
    if fault.signal not in _SIGNALS:
        return []
    frames = [frame for frame in fault.frames if not _UNTELLING.search(frame)]
    return [name for name in in_use if not frames or any(PATHS[name].library in frame for frame in frames)]
