"""Where the layers and bytes really are, read from what llama.cpp logged as it allocated them."""

import re
from collections.abc import Iterable, Sequence

from backends.protocol import worker_pb2 as pb

_LAYER = re.compile(r"layer +(\d+) assigned to device (\w+)")
_BUFFER = re.compile(r"(\S+) +(model|LoRA|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
_FIELDS = {"model": "weights_bytes", "LoRA": "weights_bytes", "KV": "kv_bytes", "RS": "kv_bytes"}


def measure(
    model_log: Iterable[str], other_log: Iterable[str], gpus: Sequence[str], reason: str
) -> pb.Placement:
    """`other_log` is that of the contexts, and of any draft model. The output counts as a layer."""
    devices = {name: pb.Device(name=name) for name in (*gpus, "CPU")}
    model_text = "".join(model_log)
    for name in dict(_LAYER.findall(model_text)).values():
        devices[name if name in devices else "CPU"].layers += 1
    for buffer, kind, mib in _BUFFER.findall(model_text + "".join(other_log)):
        # Such as CUDA0, MTL0_Mapped, CPU_REPACK or CUDA_Host.
        device = devices.get(buffer.partition("_")[0], devices["CPU"])
        field = _FIELDS.get(kind, "compute_bytes")
        setattr(device, field, getattr(device, field) + int(float(mib) * (1 << 20)))
    used = [device for device in devices.values() if device.layers or device.weights_bytes or device.kv_bytes]
    return pb.Placement(
        gpu_layers=sum(device.layers for device in used if device.name != "CPU"),
        total_layers=sum(device.layers for device in used),
        devices=used,
        reason=reason,
    )
