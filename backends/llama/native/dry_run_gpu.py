"""A GPU that the machine does not have, on which llama.cpp can make a dry run and nothing more.

It is a copy of ggml's CPU device with another name, type and buffer type. llama.cpp then places tensors and
plans its graphs as for a card that supports the CPU's operations.
"""

import ctypes
from typing import Any

from backends.llama.device import Device
from backends.llama.native import gpus
from backends.llama.native.library import bind

_Pointer = ctypes.c_void_p
_GPU = 1
# Word offsets in the structs of ggml-backend-impl.h, each followed by the size of its struct.
_NAME, _TYPE, _INIT, _BUFFER_TYPE, _SUPPORTS_BUFFER_TYPE, _OFFLOADS, _DEVICE_WORDS = 0, 3, 5, 6, 10, 11, 17
_IS_HOST, _OWNER, _BUFFER_TYPE_WORDS = 7, 8, 10
_BACKEND_DEVICE = 17
# ggml keeps pointers to these for the life of the process.
_kept: list[object] = []


def add(name: str, size_bytes: int) -> Device:
    cpu = gpus.handle("CPU")
    device = _copy(cpu, _DEVICE_WORDS)
    buffer_type = _copy(bind("ggml_backend_cpu_buffer_type", _Pointer)(), _BUFFER_TYPE_WORDS)
    label = ctypes.create_string_buffer(name.encode())
    _kept.append(label)

    def init(_device: int, _params: int) -> int:
        backend: int = bind("ggml_backend_dev_init", _Pointer, _Pointer, _Pointer)(cpu, None)
        (_Pointer * (_BACKEND_DEVICE + 1)).from_address(backend)[_BACKEND_DEVICE] = ctypes.addressof(device)
        return backend

    device[_NAME] = buffer_type[_NAME] = _callback(_Pointer, 1, lambda _: ctypes.addressof(label))
    device[_TYPE] = _callback(ctypes.c_int, 1, lambda _: _GPU)
    device[_INIT] = _callback(_Pointer, 2, init)
    device[_BUFFER_TYPE] = _callback(_Pointer, 1, lambda _: ctypes.addressof(buffer_type))
    device[_SUPPORTS_BUFFER_TYPE] = _callback(
        ctypes.c_bool, 2, lambda _, other: other == ctypes.addressof(buffer_type)
    )
    device[_OFFLOADS] = _callback(ctypes.c_bool, 2, _offloads)
    # Without the CPU's registry entry, it offers none of the CPU's repacked buffer types.
    device[_DEVICE_WORDS - 2] = _registry(device[_NAME])
    buffer_type[_IS_HOST], buffer_type[_OWNER] = None, ctypes.addressof(device)
    bind("ggml_backend_device_register", None, _Pointer)(device)
    return Device(name, "", True, size_bytes, size_bytes)


def _offloads(_device: int, operation: int) -> bool:
    """A card computes a prompt's matrix products even for weights in RAM, and needs room to copy them."""
    name: bytes = bind("ggml_op_desc", ctypes.c_char_p, _Pointer)(operation)
    return name.startswith(b"MUL_MAT")


def _registry(get_name: int) -> int:
    """A `ggml_backend_reg` that has a name and no other function."""
    registry = (_Pointer * 8)(None, get_name)
    _kept.append(registry)
    return ctypes.addressof(registry)


def _copy(address: int | None, words: int) -> Any:
    copy = (_Pointer * words)()
    ctypes.memmove(copy, _Pointer(address), ctypes.sizeof(copy))
    _kept.append(copy)
    return copy


def _callback(result: Any, pointers: int, function: Any) -> int | None:
    callback = ctypes.CFUNCTYPE(result, *[_Pointer] * pointers)(function)
    _kept.append(callback)
    return ctypes.cast(callback, _Pointer).value
