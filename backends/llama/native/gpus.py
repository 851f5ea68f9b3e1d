"""The GPUs that a model may use, and their handles."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

from backends.llama.device import Device
from backends.llama.native import library
from backends.llama.native.library import bind

_INTEGRATED = 2
# The word of `ggml_backend_dev_props` that holds `device_id`, and more words than the struct has.
_DEVICE_ID, _PROPS_WORDS = 5, 32


def handle(name: str) -> int | None:
    library.start()
    found: int | None = bind("ggml_backend_dev_by_name", ctypes.c_void_p, ctypes.c_char_p)(name.encode())
    return found


def available() -> list[Device]:
    """As llama.cpp chooses them: each card once, and an integrated GPU only if there is no other."""
    devices = library.devices()
    gpus = [device for device in devices if device.is_gpu]
    discrete = [gpu for gpu in gpus if not _is_integrated(gpu)]
    # Two backends, such as CUDA and Vulkan, may list the same card.
    cards: dict[bytes | str, Device] = {}
    for gpu in discrete or gpus:
        cards.setdefault(_bus_id(gpu) or gpu.name, gpu)
    return [_with_memory(gpu, devices, is_integrated=not discrete) for gpu in cards.values()]


def _is_integrated(gpu: Device) -> bool:
    return bool(bind("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(handle(gpu.name)) == _INTEGRATED)


def _bus_id(gpu: Device) -> bytes | None:
    props = (ctypes.c_char_p * _PROPS_WORDS)()
    bind("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.c_void_p)(handle(gpu.name), props)
    found: bytes | None = props[_DEVICE_ID]
    return found


def _with_memory(gpu: Device, devices: Sequence[Device], is_integrated: bool) -> Device:
    if not gpu.total_bytes:
        # llama.cpp, too, gives the host's memory to a device that reports none.
        cpu = next(device for device in devices if device.name == "CPU")
        return replace(gpu, free_bytes=cpu.free_bytes, total_bytes=cpu.total_bytes, shares_ram=True)
    # Metal lists Apple's GPUs as discrete.
    return replace(gpu, shares_ram=is_integrated or gpu.description.startswith("Apple"))
