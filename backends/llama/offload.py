"""How many layers go to the GPU, and why no more."""

import ctypes
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from backends.errors import WorkerError
from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb

# llama.cpp takes any larger number of layers as all of them.
ALL_LAYERS = 999
# Left free on each GPU for the driver's own allocations, which a dry run does not see.
MARGIN_BYTES = 512 << 20
# Each GPU backend's library, and the driver library that it needs.
_DRIVERS = {
    "cuda": "libcuda.so.1",
    "hip": "libamdhip64.so",
    "vulkan": "libvulkan.so.1",
    "metal": "",
    "sycl": "",
}


@dataclass(frozen=True, slots=True)
class Offload:
    layers: int
    reason: str
    # Set when the config asks for more than it gets.
    remedy: str = ""


def why_no_gpu(libraries: Path) -> tuple[str, str]:
    """The cause and the remedy, for a library that lists no GPU."""
    built = [name for name in _DRIVERS if any(libraries.glob(f"*ggml-{name}*"))]
    if not built:
        remedy = "Run `make install BUILD_TYPE=cublas` (or metal, vulkan, hipblas), or use the CUDA image"
        return "no GPU support in this build", remedy
    if not any(_loads(_DRIVERS[name]) for name in built):
        return (
            f"no driver: {_DRIVERS[built[0]]} is missing",
            "Install the GPU's driver; in Docker, pass `--gpus all`",
        )
    return (
        "no visible device: the driver shows no GPU",
        "Check CUDA_VISIBLE_DEVICES and the container's devices",
    )


def _loads(driver: str) -> bool:
    try:
        return not driver or bool(ctypes.CDLL(driver))
    except OSError:
        return False


def _companion_bytes(settings: pb.LlamaSpec) -> int:
    """The projector and the draft model follow the model onto the GPU, and its dry run sees neither."""
    return sum(Path(file).stat().st_size for file in (settings.mmproj, settings.draft_model) if file)


def plan_offload(
    settings: pb.LlamaSpec,
    gpus: Sequence[Device],
    bytes_needed: Callable[[int], Mapping[str, int]],
    absence: Callable[[], tuple[str, str]],
) -> Offload:
    """`bytes_needed` gives what each device would hold with so many layers offloaded."""
    is_set = settings.HasField("gpu_layers")
    wanted = min(settings.gpu_layers, ALL_LAYERS) if is_set and settings.gpu_layers >= 0 else ALL_LAYERS

    def is_too_many(layers: int) -> bool:
        needed = Counter(bytes_needed(layers))
        needed[gpus[0].name] += _companion_bytes(settings)
        return any(needed[gpu.name] > max(0, gpu.free_bytes - MARGIN_BYTES) for gpu in gpus)

    if not wanted:
        layers, cause, remedy = 0, "gpu_layers is 0", "Raise gpu_layers"
    elif not gpus:
        layers, (cause, remedy) = 0, absence()
    elif not is_too_many(wanted):
        return Offload(
            wanted, f"gpu_layers is {settings.gpu_layers}" if is_set else "every layer fits on the GPU"
        )
    else:
        layers = bisect_left(range(1, wanted), True, key=is_too_many)
        free_mib = sum(gpu.free_bytes for gpu in gpus) >> 20
        cause = f"too little memory: the GPU has {free_mib} MiB free, which holds {layers} layers"
        remedy = "Free some GPU memory, lower context_size or kv_pool, or use a smaller quantisation"
    if settings.gpu_required and (is_set or not layers):
        raise WorkerError(
            "model_load_failed",
            f"gpu_required is set, but the model cannot have the GPU: {cause}",
            f"{remedy}; or remove gpu_required",
        )
    return Offload(layers, cause, remedy if is_set and wanted else "")
