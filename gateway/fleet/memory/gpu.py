"""What the gateway knows of GPUs: their free memory, and the devices that a worker has used."""

import functools
import importlib.util
from pathlib import Path

from backends.protocol import worker_pb2 as pb
from gateway import machine


@functools.cache
def has_cuda_build() -> bool:
    """Read from the bindings' files, since the gateway must not load them."""
    package = importlib.util.find_spec("llama_cpp")
    return bool(package and package.origin and any(Path(package.origin).parent.glob("lib/*ggml-cuda*")))


def free_gpu_bytes(spec: pb.ModelSpec) -> int | None:
    """None when this model will use no GPU whose memory can be read."""
    declined = spec.llama.HasField("gpu_layers") and spec.llama.gpu_layers == 0
    if spec.backend != "llama" or declined or not has_cuda_build() or not (gpus := machine.gpus()):
        return None
    return sum(gpu.free_bytes for gpu in gpus) if any(gpu.total_bytes for gpu in gpus) else None


def gpu_bytes(placement: pb.Placement) -> int:
    devices = [device for device in placement.devices if not device.name.startswith("CPU")]
    return sum(device.weights_bytes + device.kv_bytes + device.compute_bytes for device in devices)


def device_name(placement: pb.Placement) -> str:
    """Such as CPU, CUDA0 or CUDA0+CPU: the devices that run layers."""
    names = [device.name for device in placement.devices if device.layers]
    return "+".join(names or [device.name for device in placement.devices]) or "CPU"
