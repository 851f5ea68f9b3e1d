"""Compares the kernel with ggml's on three small operations, before it is trusted with a model."""

from collections.abc import Iterator
from contextlib import closing
from typing import Final

import numpy as np

from backends.llama.attention.hook import Hook
from backends.llama.attention.operation import Floats, Inputs, Operation

# ggml rounds the queries to the cache's type, which moves a row by up to 1%. A wrong kernel does far worse.
TOLERANCE: Final = 0.05
# Enough cells for the keys to be split, and a number that leaves a ragged block.
_HEADS, _KV_HEADS, _HEAD_SIZE, _CELLS, _COLUMNS = 6, 2, 64, 267, 320


def disagreement(hook: Hook, instruction_set: str) -> str | None:
    """What is wrong with this instruction set's kernel, if anything. It is left selected.

    One thread is enough for every path but the barriers, and stays quick on a busy machine.
    """
    for inputs in _cases():
        with closing(Operation(inputs)) as operation:
            hook.select(None)
            operation.compute(threads=1)
            expected, served = operation.result(), hook.served
            hook.select(instruction_set)
            operation.compute(threads=1)
            error = np.linalg.norm(operation.result() - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        if hook.served == served:
            return "ggml did not hand it a trial operation"
        if not error.max() <= TOLERANCE:
            return f"its {instruction_set} result is {error.max():.0%} off ggml's"
    return None


def _cases() -> Iterator[Inputs]:
    """One token of each of two sequences, a draft, and a prompt. Each takes another path in the kernel."""
    k, v = _values(2, _CELLS, _KV_HEADS, _HEAD_SIZE)
    columns = np.arange(_COLUMNS)
    for slices, tokens, cache in ((2, 1, "f16"), (1, 7, "q8_0"), (1, 64, "f16")):
        positions = np.arange(_CELLS - tokens, _CELLS)[:, None]
        mask = np.where(columns <= positions, 0, -np.inf).astype(np.float32)
        rows = [np.where(columns < _CELLS, (7 * columns + each) % _CELLS, -1) for each in range(slices)]
        q = 3 * _values(slices, tokens, _HEADS, _HEAD_SIZE)
        masks, sinks = np.stack([mask] * slices), 5 * _values(_HEADS)
        yield Inputs(q, k, v, masks, np.array(rows, np.int32), cache, cache, sinks, softcap=30 * (tokens > 1))


def _values(*shape: int) -> Floats:
    """Scattered between -1 and 1. Importing numpy.random would take longer than the whole check."""
    index = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    return (index * index * np.uint32(2654435761) / 2**31 - 1).astype(np.float32)
