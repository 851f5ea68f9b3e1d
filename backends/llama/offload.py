"""Fits a model to this machine's GPUs, with llama.cpp's dry run as the measure."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from backends.llama import fit
from backends.llama.device import Device
from backends.llama.loader import shape_for
from backends.llama.native import dry_run, library
from backends.llama.native.library import lib
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb

# Each GPU backend's library, and the driver library that it needs.
_DRIVERS = {
    "cuda": "libcuda.so.1",
    "hip": "libamdhip64.so",
    "vulkan": "libvulkan.so.1",
    "metal": "",
    "sycl": "",
}


def plan_offload(
    spec: pb.ModelSpec, gpus: Sequence[Device], on_dry_run: Callable[[], object] = lambda: None
) -> fit.Fit:
    """A model that will run on the CPU alone gets no dry run."""
    if fit.declines_gpu(spec.llama):
        return fit.without_gpu(spec.llama, "gpu_layers is 0", "Raise gpu_layers")
    if not gpus:
        return fit.without_gpu(spec.llama, *why_no_gpu(library.FOLDER))

    def measure(plan: fit.Plan) -> Mapping[str, int]:
        on_dry_run()
        return bytes_needed(spec, plan)

    return fit.fit(spec, network_of(spec), gpus, measure)


def bytes_needed(spec: pb.ModelSpec, plan: fit.Plan) -> Mapping[str, int]:
    planned = plan.apply(spec)
    return dry_run.bytes_needed(spec.weights, planned, plan.gpu_layers, partial(shape_for, planned))


def network_of(spec: pb.ModelSpec) -> fit.Network:
    header = pb.ModelSpec(llama=pb.LlamaSpec(overrides=spec.llama.overrides, devices=[fit.NO_DEVICE]))
    with library.captured_log(muted=True):
        model = Model(spec.weights, header, dry_run=True)
    layers = model.layers + lib.llama_model_n_layer_nextn(model.pointer) + 1
    experts = int(model.metadata(f"{model.architecture}.expert_count") or 0)
    model.close()
    return fit.Network(layers, experts > 0, fit.companion_bytes(spec.llama))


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
