"""Where the layers and bytes really are, read from what llama.cpp logged as it allocated them."""

import re
from collections.abc import Iterable, Mapping

from backends.protocol import worker_pb2 as pb

_LAYER = re.compile(r"layer +(\d+) assigned to device (\w+)")
_BUFFER = re.compile(r"(\S+) +(model|LoRA|KV|RS|rotation|compute|output) buffer size = +([\d.]+) MiB")
_FIELDS = dict.fromkeys(("model", "LoRA"), "weights_bytes") | dict.fromkeys(
    ("KV", "RS", "rotation"), "kv_bytes"
)


def measure(
    model_log: Iterable[str], other_log: Iterable[str], gpus: Mapping[str, str], reason: str
) -> pb.Placement:
    """`other_log` is that of the contexts, and of any draft model. The output counts as a layer.

    `gpus` gives each GPU's name by the name of its buffer type.
    """
    devices = {name: pb.Device(name=name) for name in (*gpus.values(), "CPU")}
    model_text = "".join(model_log)
    for name in dict(_LAYER.findall(model_text)).values():
        devices[name if name in devices else "CPU"].layers += 1
    for buffer, kind, mib in _BUFFER.findall(model_text + "".join(other_log)):
        # MTL0_Mapped is a variant of a GPU's buffer type. CPU_REPACK and CUDA_Host are in RAM.
        device = devices[gpus.get(buffer) or gpus.get(buffer.partition("_")[0], "CPU")]
        field = _FIELDS.get(kind, "compute_bytes")
        setattr(device, field, getattr(device, field) + int(float(mib) * (1 << 20)))
    used = [device for device in devices.values() if device != pb.Device(name=device.name)]
    return pb.Placement(
        gpu_layers=sum(device.layers for device in used if device.name != "CPU"),
        total_layers=sum(device.layers for device in used),
        devices=used,
        reason=reason,
    )
