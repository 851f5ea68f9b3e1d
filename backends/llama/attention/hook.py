"""Loads the kernel's library, and adds it to ggml's CPU backend. It then serves the whole process."""

import ctypes
import functools
import os
import shlex
import sys
from ctypes import c_int, c_void_p
from typing import Final

from backends import symbols
from backends.llama.attention import build
from backends.llama.native import library

# ggml_backend_cpu_get_extra_buffer_types(), which GCC and Clang mangle alike.
_EXTRA_BUFFER_TYPES: Final = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"
# Of ggml_op, in the order that attention_install takes them.
_OPS: Final = {"FLASH_ATTN_EXT": 71, "CPY": 33, "PAD": 61}
_BUILD: Final = f"run `{shlex.quote(sys.executable)} -m {build.__name__}`"


class Unavailable(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class Hook:
    """The library, once it is installed. ggml's kernel serves until `select` names another."""

    def __init__(self, native: ctypes.CDLL) -> None:
        self._native = native
        native.attention_select.restype = ctypes.c_bool
        native.attention_served.restype = native.attention_declined.restype = ctypes.c_uint64

    def select(self, instruction_set: str | None) -> bool:
        """None, or a set that this CPU lacks, selects ggml's kernel. No graph may be running."""
        return bool(self._native.attention_select((instruction_set or "").encode()))

    @property
    def served(self) -> int:
        return int(self._native.attention_served())

    @property
    def declined(self) -> int:
        return int(self._native.attention_declined())


@functools.cache
def install() -> Hook:
    """Raises Unavailable. Safe to call twice."""
    path = build.FOLDER / build.library_name()
    if not build.instruction_sets():
        raise Unavailable("it has no code for this kind of CPU", "It needs x86-64 or 64-bit Arm")
    if not path.is_file():
        raise Unavailable("its library is not built", f"With a C++ compiler on PATH, {_BUILD}")
    try:
        native = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"its library does not load: {error}", f"Delete it, and {_BUILD}") from error
    native.attention_install(*_ggml_entry_points(), *_OPS.values())
    return Hook(native)


def _ggml_entry_points() -> tuple[c_void_p, ...]:
    """The CPU backend's list of extra buffer types, its barrier, and its conversion to f16."""
    remedy = "Install the version of llama-cpp-python that llamayard pins"
    listing = library.cpu_function("ggml_backend_dev_get_extra_bufts")
    name_of = library.bind("ggml_op_name", ctypes.c_char_p, c_int)
    if not listing or any(name_of(op) != name.encode() for name, op in _OPS.items()):
        raise Unavailable("this ggml is not the one that it was written for", remedy)
    # Models choose their buffers from a copy of the list, made at the first call. Ours must not be in it.
    ctypes.CFUNCTYPE(c_void_p, c_void_p)(listing)(library.cpu_device())
    try:
        # A portable build has a library for each CPU generation, so find the one that ggml chose.
        backend = ctypes.CDLL(symbols.path_at(listing), os.RTLD_NOLOAD)
        buffer_types = ctypes.CFUNCTYPE(c_void_p)((_EXTRA_BUFFER_TYPES, backend))()
        functions = backend.ggml_barrier, backend.ggml_cpu_fp32_to_fp16
        return c_void_p(buffer_types), *(ctypes.cast(each, c_void_p) for each in functions)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this build of ggml has no place for it: {error}", remedy) from error
