"""The cast of an encoder's padded keys and values gives ggml's own bits, and leaves other casts to it."""

import ctypes
from ctypes import c_int, c_int64, c_void_p

import numpy as np
import pytest

from backends.llama.attention.operation import _data, _InitParams
from backends.llama.native import library
from backends.llama.native.library import bind

F32, F16 = 0, 1


def cast_in_ggml(values, padding, axes, threads):
    """`padding` is the counts before and after each axis, and `axes` the permutation, in ggml's order."""
    context = bind("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 24, None, False))

    def add(name, tensor, *numbers):
        return bind(name, c_void_p, c_void_p, c_void_p, *[c_int] * len(numbers))(context, tensor, *numbers)

    new = bind("ggml_new_tensor_3d", c_void_p, c_void_p, c_int, *[c_int64] * 3)
    tensor = new(context, F32, *reversed(values.shape))
    ctypes.memmove(_data(tensor), values.ctypes.data, values.nbytes)
    result = add("ggml_cast", add("ggml_permute", add("ggml_pad_ext", tensor, *padding, 0, 0), *axes, 3), F16)
    size = bind("ggml_nbytes", ctypes.c_size_t, c_void_p)(result)
    ctypes.memset(_data(result), 0xFF, size)
    graph = bind("ggml_new_graph", c_void_p, c_void_p)(context)
    bind("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, result)
    backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_void_p)(library.cpu_device(), None)
    ctypes.CFUNCTYPE(None, c_void_p, c_int)(library.cpu_function("ggml_backend_set_n_threads"))(
        backend, threads
    )
    assert not bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(backend, graph)
    data = ctypes.string_at(_data(result), size)
    bind("ggml_backend_free", None, c_void_p)(backend)
    bind("ggml_free", None, c_void_p)(context)
    return data


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "padding", "axes"),
    [
        ((15, 12, 32), (0, 0, 0, 0, 0, 241), (0, 2, 1)),
        ((1, 2, 21), (0, 0, 0, 0, 0, 255), (0, 2, 1)),
        ((256, 1, 64), (0, 0, 0, 0, 0, 0), (0, 2, 1)),
        # These are not what llama.cpp builds.
        ((3, 8, 8), (0, 0, 0, 0, 5, 0), (0, 2, 1)),
        ((3, 8, 8), (0, 0, 0, 0, 0, 5), (0, 1, 2)),
        ((3, 8, 8), (0, 0, 0, 0, 0, 5), (1, 0, 2)),
    ],
)
def test_the_bits_are_ggmls(kernel, shape, padding, axes, threads):
    random = np.random.default_rng(0)
    # The range takes in f16's subnormal numbers and its infinities.
    values = (random.normal(size=shape) * 10.0 ** random.integers(-9, 7, shape)).astype(np.float32)
    ours = cast_in_ggml(values, padding, axes, threads)
    kernel[0].select(None)
    assert ours == cast_in_ggml(values, padding, axes, threads)
