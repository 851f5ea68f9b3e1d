"""What a model and its context would take on each device, found without allocating."""

import ctypes
import sys
from collections import Counter
from collections.abc import Callable, Iterator

from backends.llama.native.context import Context, Shape
from backends.llama.native.library import bind, buffer_device, captured_log
from backends.llama.native.model import Model
from backends.llama.native.mtp import HeadContext
from backends.protocol import worker_pb2 as pb

# The figures come only as a C++ std::map, so its tree is walked by hand. These are the word
# offsets of the root in the map, and of a node's children and value, in libc++ and libstdc++.
_ROOT, _LEFT, _RIGHT = (1, 0, 1) if sys.platform == "darwin" else (2, 2, 3)
_VALUE = 4
_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"


class _Map(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 6),)


def bytes_needed(
    path: str, spec: pb.ModelSpec, gpu_layers: int, shape_for: Callable[[bool], Shape]
) -> Counter[str]:
    """Weights, KV cache and compute buffers together, by the name of the GPU, or "CPU".

    `shape_for` takes whether the model is stateful.
    """
    with captured_log(muted=True):
        model = Model(path, spec, gpu_layers, dry_run=True)
        try:
            context = Context(model, spec, shape_for(model.stateful))
            needed = _breakdown(context)
            if context.feeds_mtp_head:
                head = HeadContext(context, spec)
                needed += _breakdown(head, weights=False)
                head.close()
            context.close()
            return needed
        finally:
            model.close()


def _breakdown(context: Context, *, weights: bool = True) -> Counter[str]:
    breakdown = bind(_BREAKDOWN, _Map, ctypes.c_void_p)(context.pointer)
    needed: Counter[str] = Counter()
    for buffer_type, weights_bytes, *sizes in _entries(breakdown.words[_ROOT]):
        needed[buffer_device(buffer_type)] += weights * weights_bytes + sum(sizes)
    return needed


def _entries(address: int) -> Iterator[list[int]]:
    if address:
        words = (ctypes.c_size_t * (_VALUE + 4)).from_address(address)
        yield list(words[_VALUE:])
        yield from _entries(words[_LEFT])
        yield from _entries(words[_RIGHT])
