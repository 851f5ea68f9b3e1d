"""The few things that an encoder needs from a GGUF file's tensors, which llama.cpp's API keeps to itself."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from backends.llama.native.library import bind

Floats = NDArray[np.float32]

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


class SecondText:
    """Input vectors for the document of a BERT pair.

    A cross-encoder learns that the document's tokens have type 1, but llama.cpp adds type 0 to every
    token. So the document goes in as vectors that already hold the difference.
    """

    def __init__(self, tokens: Stored, token_count: int, types: Stored, type_count: int) -> None:
        self._tokens, self._type = _map(tokens, token_count), tokens.type
        first, second = _decode(_map(types, type_count)[:2], types.type)
        self._difference: Floats = second - first

    def vectors(self, tokens: Sequence[int]) -> Floats:
        return _decode(self._tokens[list(tokens)], self._type) + self._difference


def _map(matrix: Stored, rows: int) -> NDArray[np.uint8]:
    return np.memmap(matrix.path, np.uint8, "r", matrix.offset, (rows, matrix.size_bytes // rows))


def _decode(rows: NDArray[np.uint8], stored_as: int) -> Floats:
    # Slow to import, and only a reranker needs it.
    from gguf import GGMLQuantizationType, quants

    return quants.dequantize(np.asarray(rows), GGMLQuantizationType(stored_as))
