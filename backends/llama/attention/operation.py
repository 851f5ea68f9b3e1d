"""One flash attention operation as a ggml graph, computed by whichever CPU kernel is selected."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from backends.llama.native import library
from backends.llama.native.library import bind

Floats = NDArray[np.float32]

_TYPES: Final = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "i32": 26}
# Room for the graph and the tensors' descriptions.
_OVERHEAD_BYTES: Final = 1 << 20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", ctypes.c_bool))


@dataclass(frozen=True)
class Inputs:
    """As a unified KV cache gives them. A slice is one sequence's tokens, or all of a mixed batch."""

    # [slices, tokens, heads, head size]
    q: Floats
    # [cells, KV heads, head size]
    k: Floats
    v: Floats
    # [slices, tokens, columns]
    mask: Floats
    # [slices, columns]: each column's cell, or -1.
    kv_rows: NDArray[np.int32]
    k_type: str = "f16"
    v_type: str = "f16"
    # [heads]
    sinks: Floats | None = None
    max_bias: float = 0
    softcap: float = 0


class Operation:
    """Close it to free its memory."""

    def __init__(self, inputs: Inputs) -> None:
        library.start()
        self._shape = (*inputs.q.shape[:3], inputs.v.shape[-1])
        arrays = (inputs.q, inputs.k, inputs.v, inputs.mask, inputs.kv_rows)
        size = _OVERHEAD_BYTES + sum(each.nbytes for each in arrays) + 4 * int(np.prod(self._shape))
        self._context = context = bind("ggml_init", c_void_p, _InitParams)(_InitParams(size, None, False))
        # llama.cpp keeps the heads of a token or cell side by side, and swaps the two axes in a view.
        permute = bind("ggml_permute", c_void_p, c_void_p, c_void_p, *[c_int] * 4)
        q, k, v = (
            permute(context, self._tensor(values, kind), 0, 2, 1, 3)
            for values, kind in ((inputs.q, "f32"), (inputs.k, inputs.k_type), (inputs.v, inputs.v_type))
        )
        mask, kv_rows = self._tensor(inputs.mask[:, None], "f16"), self._tensor(inputs.kv_rows, "i32")
        attention = bind("ggml_flash_attn_ext_rows", c_void_p, *[c_void_p] * 6, *[c_float] * 3)
        scale = inputs.q.shape[-1] ** -0.5
        self._result = attention(context, q, k, v, mask, kv_rows, scale, inputs.max_bias, inputs.softcap)
        if inputs.sinks is not None:
            add_sinks = bind("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)
            add_sinks(self._result, self._tensor(inputs.sinks, "f32"))
        self._graph = bind("ggml_new_graph", c_void_p, c_void_p)(context)
        bind("ggml_build_forward_expand", None, c_void_p, c_void_p)(self._graph, self._result)
        self._backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_void_p)(
            library.cpu_device(), None
        )
        address = library.cpu_function("ggml_backend_set_n_threads")
        self._set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)(address)
        self._compute = bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)

    def compute(self, threads: int) -> None:
        self._set_threads(self._backend, threads)
        if status := self._compute(self._backend, self._graph):
            raise RuntimeError(f"ggml could not compute attention (status {status})")

    def result(self) -> Floats:
        """A copy, as [slices, tokens, heads, head size]."""
        values = ctypes.cast(_data(self._result), ctypes.POINTER(c_float))
        return np.array(np.ctypeslib.as_array(values, self._shape), np.float32)

    def close(self) -> None:
        bind("ggml_backend_free", None, c_void_p)(self._backend)
        bind("ggml_free", None, c_void_p)(self._context)

    def _tensor(self, values: NDArray[Any], kind: str) -> int:
        sizes = (c_int64 * values.ndim)(*reversed(values.shape))
        new = bind("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
        tensor: int = new(self._context, _TYPES[kind], values.ndim, sizes)
        values = np.ascontiguousarray(values, np.int32 if kind == "i32" else np.float32)
        if kind == "i32":
            ctypes.memmove(_data(tensor), values.ctypes.data, values.nbytes)
        else:
            convert = bind(
                "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p
            )
            convert(
                _TYPES[kind], values.ctypes.data, _data(tensor), 0, values.size // sizes[0], sizes[0], None
            )
        return tensor


def _data(tensor: int) -> int:
    return int(bind("ggml_get_data", c_void_p, c_void_p)(tensor))
