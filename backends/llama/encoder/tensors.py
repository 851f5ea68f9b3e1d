"""The few things that an encoder needs from a GGUF file's tensors, which llama.cpp's API keeps to itself."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from backends.llama.native.gguf_file import Stored

Floats = NDArray[np.float32]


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
