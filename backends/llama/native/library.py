"""The loaded libraries: their log, their ggml backends and their devices."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp

from backends.llama.device import Device

# The bindings' annotations do not describe what ctypes accepts and returns.
lib: Any = llama_cpp.llama_cpp
BINDINGS_VERSION: str = llama_cpp.__version__
FOLDER = Path(lib._base_path)

_DEBUG, _ERROR, _CONTINUED = 1, 4, 5
_GPU_TYPES = (1, 2)


def with_gil(function: Any) -> Any:
    """The same C function, called without dropping the GIL.

    Winning the GIL back from a busy thread takes far longer than these calls do.
    """
    return ctypes.cast(function, ctypes.PYFUNCTYPE(function.restype, *function.argtypes))


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """A function of llama.cpp or ggml that the bindings leave out."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, lib._lib))


class Capture(list[str]):
    """Lines of the native log, at every level."""

    first_error: str | None = None


class _Log:
    """Passes the native log to stderr, where the gateway reads it to explain a crash."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self.muted = False
        self._level = _DEBUG
        self.callback = lib.llama_log_callback(self._write)

    def _write(self, level: int, text: bytes, _data: object) -> None:
        if level != _CONTINUED:
            self._level = level
        line = text.decode(errors="replace")
        for capture in self.captures:
            capture.append(line)
            if level == _ERROR and capture.first_error is None:
                capture.first_error = line.strip()
        if self._level != _DEBUG and not self.muted:
            sys.stderr.write(line)
            sys.stderr.flush()


_log = _Log()
log_callback = _log.callback


@contextmanager
def captured_log(*, muted: bool = False) -> Iterator[Capture]:
    """Collect what llama.cpp logs meanwhile."""
    lines = Capture()
    was_muted, _log.muted = _log.muted, muted or _log.muted
    _log.captures.append(lines)
    try:
        yield lines
    finally:
        _log.captures = [capture for capture in _log.captures if capture is not lines]
        _log.muted = was_muted


@functools.cache
def start() -> None:
    """Prepare the library. Safe to call twice."""
    lib.llama_log_set(log_callback, None)
    if not bind("ggml_backend_reg_count", ctypes.c_size_t)():
        # A portable build. Left to itself, ggml would also search the working directory.
        bind("ggml_backend_load_all_from_path", None, ctypes.c_char_p)(os.fsencode(FOLDER))
    if bind("ggml_backend_reg_count", ctypes.c_size_t)():
        lib.llama_backend_init()


def version() -> str:
    return str(lib.llama_version().decode())


def system_info() -> str:
    return str(lib.llama_print_system_info().decode())


def devices() -> list[Device]:
    start()
    count = bind("ggml_backend_dev_count", ctypes.c_size_t)()
    return [
        _describe(bind("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)(i)) for i in range(count)
    ]


def _describe(device: int) -> Device:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    measure = bind("ggml_backend_dev_memory", None, *[ctypes.c_void_p] * 3)
    measure(device, ctypes.byref(free), ctypes.byref(total))
    return Device(
        name=bind("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)(device).decode(),
        description=bind("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)(device).decode(),
        is_gpu=bind("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(device) in _GPU_TYPES,
        free_bytes=free.value,
        total_bytes=total.value,
    )
