"""Tensors that are read a block at a time, so that memory does not grow with the model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from backends.convert.errors import FETCH_AGAIN, ConversionError

Floats = NDArray[np.float32]

_BLOCK_VALUES: Final = 1 << 20


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    # Yields the values as matrices of whole rows, in order.
    blocks: Callable[[], Iterator[Floats]]
    stored_as: GGMLQuantizationType = GGMLQuantizationType.F32

    def whole(self) -> Floats:
        return np.concatenate(list(self.blocks())).reshape(self.shape)

    def changed(self, change: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> "Tensor":
        """Apply `change` when the tensor is written. It needs the whole tensor in memory."""
        return replace(self, shape=shape or self.shape, blocks=lambda: _split(change(self.whole())))


@dataclass(frozen=True, slots=True)
class Encoded:
    """A tensor as the bytes that go to the output."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType
    chunks: Callable[[], Iterator[bytes]]

    @property
    def size_bytes(self) -> int:
        return size_bytes(self.shape, self.type)


def size_bytes(shape: tuple[int, ...], stored_as: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[stored_as]
    return math.prod(shape) // block_values * block_bytes


def in_memory(values: Floats) -> Tensor:
    return Tensor(values.shape, lambda: _split(values))


def raw(path: Path, offset: int, shape: tuple[int, ...], stored_as: GGMLQuantizationType) -> Encoded:
    """The tensor at `offset` in a file, as it stands."""
    row_bytes = size_bytes(shape[-1:], stored_as)
    rows, step = math.prod(shape[:-1]), _block_rows(shape)

    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(offset)
            for first in range(0, rows, step):
                wanted = min(step, rows - first) * row_bytes
                if len(chunk := file.read(wanted)) < wanted:
                    raise ConversionError(f"{path} is cut off", FETCH_AGAIN)
                yield chunk

    return Encoded(shape, stored_as, chunks)


def decoded(source: Encoded) -> Tensor:
    def blocks() -> Iterator[Floats]:
        for chunk in source.chunks():
            rows = np.frombuffer(chunk, np.uint8).reshape(-1, size_bytes(source.shape[-1:], source.type))
            yield quants.dequantize(rows, source.type)

    return Tensor(source.shape, blocks, source.type)


def encoded(tensor: Tensor, target: GGMLQuantizationType) -> Encoded:
    """Encode as `target`, or as f16 where a row is not a whole number of its blocks."""
    if tensor.shape[-1] % GGML_QUANT_SIZES[target][0]:
        target = GGMLQuantizationType.F16

    def chunks() -> Iterator[bytes]:
        for block in tensor.blocks():
            with np.errstate(over="raise"):
                try:
                    yield quants.quantize(block, target).tobytes()
                except FloatingPointError:
                    raise ConversionError(
                        f"A weight is too large for {target.name.lower()}", "Convert with --quantize bf16"
                    ) from None

    return Encoded(tensor.shape, target, chunks)


def _block_rows(shape: tuple[int, ...]) -> int:
    return max(1, _BLOCK_VALUES // shape[-1])


def _split(values: Floats) -> Iterator[Floats]:
    rows, step = values.reshape(-1, values.shape[-1]), _block_rows(values.shape)
    for first in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[first : first + step])
