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
# The CPU, and accelerators such as BLAS that compute in its memory.
_HOST_TYPES = (0, 3)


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
    return [_describe(device) for device in _device_pointers()]


def buffer_device(buffer_type: int) -> str:
    """The GPU whose memory a buffer type takes, or "CPU". A GPU's pinned host buffers are in RAM."""
    device = bind("ggml_backend_buft_get_device", ctypes.c_void_p, ctypes.c_void_p)(buffer_type)
    if not device or bind("ggml_backend_buft_is_host", ctypes.c_bool, ctypes.c_void_p)(buffer_type):
        return "CPU"
    if bind("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(device) in _HOST_TYPES:
        return "CPU"
    return str(bind("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)(device).decode())


def gpus_by_buffer_type() -> dict[str, str]:
    """Each GPU's name, by the name that the log gives its buffers. The two need not be alike."""
    type_of = bind("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p)
    name_of = bind("ggml_backend_buft_name", ctypes.c_char_p, ctypes.c_void_p)
    owners = {name_of(each).decode(): buffer_device(each) for each in map(type_of, _device_pointers())}
    return {name: device for name, device in owners.items() if device != "CPU"}


def cpu_device() -> int | None:
    """None in a portable build that has no kernels for this CPU."""
    start()
    device: int | None = bind("ggml_backend_dev_by_type", ctypes.c_void_p, ctypes.c_int)(0)
    return device


def cpu_function(name: str) -> int:
    """The address of one of the functions that the CPU backend offers by name, or 0."""
    if not (device := cpu_device()):
        return 0
    registry = bind("ggml_backend_dev_backend_reg", ctypes.c_void_p, ctypes.c_void_p)(device)
    find = bind("ggml_backend_reg_get_proc_address", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    return find(registry, name.encode()) or 0


def _device_pointers() -> list[int]:
    start()
    count = bind("ggml_backend_dev_count", ctypes.c_size_t)()
    return [bind("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)(i) for i in range(count)]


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
