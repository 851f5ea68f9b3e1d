"""Tells one build of llama.cpp on one kind of CPU from another, without loading it."""

import functools
import hashlib
import importlib.util
import os
import platform
from contextlib import suppress
from pathlib import Path

from backends.llama.attention import build
from gateway import machine


def build_id() -> str:
    """It changes with the CPU's instruction sets, and whenever the libraries are installed anew."""
    stamps = []
    for library in (*_libraries(), *build.FOLDER.glob(f"{build.NAME}-*.so")):
        with suppress(OSError):
            stat = library.stat()
            stamps.append((library.name, stat.st_size, stat.st_mtime_ns))
    return hashlib.sha256(repr((_cpu(), sorted(stamps))).encode()).hexdigest()[:16]


def _libraries() -> list[Path]:
    """The ggml libraries, in the places where the bindings look for them."""
    if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return list(Path(folder).glob("*ggml*"))
    package = importlib.util.find_spec("llama_cpp")
    return list(Path(package.origin).parent.glob("lib/*ggml*")) if package and package.origin else []


@functools.cache
def _cpu() -> tuple[str, ...]:
    return (platform.machine(), *sorted(machine.cpu_flags()))
