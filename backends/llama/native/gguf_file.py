"""Finds tensors in a GGUF file, which llama.cpp's own API keeps to itself."""

import ctypes
import os
from dataclasses import dataclass
from typing import Final

from backends.llama.native.library import bind

_FILE: Final = ctypes.c_void_p


class _OpenParameters(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


@dataclass(frozen=True, slots=True)
class Stored:
    """A matrix where it lies in the file."""

    path: str
    offset: int
    size_bytes: int
    type: int


def find(path: str, *names: str) -> dict[str, Stored]:
    """Those of `names` that the file holds."""
    opener = bind("gguf_init_from_file", _FILE, ctypes.c_char_p, _OpenParameters)
    if not (file := opener(os.fsencode(path), _OpenParameters(True, None))):
        return {}

    def fact(name: str, result: type, index: int) -> int:
        return int(bind(f"gguf_get_tensor_{name}", result, _FILE, ctypes.c_int64)(file, index))

    start = bind("gguf_get_data_offset", ctypes.c_size_t, _FILE)(file)
    index_of = bind("gguf_find_tensor", ctypes.c_int64, _FILE, ctypes.c_char_p)
    found = {
        name: Stored(
            path,
            start + fact("offset", ctypes.c_size_t, index),
            fact("size", ctypes.c_size_t, index),
            fact("type", ctypes.c_int, index),
        )
        for name in names
        if (index := index_of(file, name.encode())) >= 0
    }
    bind("gguf_free", None, _FILE)(file)
    return found
