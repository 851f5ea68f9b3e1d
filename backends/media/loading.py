"""The steps of a load that do not depend on the engine."""

from collections.abc import Sequence
from pathlib import Path

from backends.base import Progress
from backends.errors import WorkerError
from backends.media.options import config_of
from backends.protocol import worker_pb2 as pb

BLOCK_BYTES = 8 * 1024**2


def read_ahead(path: Path, progress: Progress) -> None:
    """Bring a file into the page cache with progress, for an engine that reports none on a slow disk."""
    block = bytearray(BLOCK_BYTES)
    try:
        size_bytes = path.stat().st_size
        with path.open("rb") as file:
            while file.readinto(block):
                progress("reading weights", file.tell() / size_bytes)
    except OSError as error:
        raise WorkerError(
            "model_load_failed", f"{path} cannot be read: {error.strerror}", "Check the path and its rights"
        ) from None


def describe_load(
    spec: pb.ModelSpec, ability: str, devices: Sequence[pb.Device], why_cpu: str, warnings: Sequence[str] = ()
) -> pb.Loaded:
    """Hold the measured `devices` against the config. These engines put a model wholly on a GPU, or not."""
    asked = spec.llama.gpu_layers if spec.llama.HasField("gpu_layers") else None
    gpus = [device for device in devices if device.name != "CPU"]
    reason = "the model fits the GPU" if gpus else "gpu_layers is 0" if asked == 0 else why_cpu
    if spec.llama.gpu_required and not gpus:
        raise WorkerError(
            "model_load_failed",
            f"{spec.name!r} requires a GPU, but {reason}",
            f"Install a GPU build of its engine, or remove gpu_required from {config_of(spec)}",
        )
    loaded = pb.Loaded(abilities=[ability], threads=spec.threads, parallel=1, warnings=warnings)
    if asked and not gpus:
        loaded.warnings.append(f"gpu_layers is {asked}, but the model runs on the CPU: {reason}")
    if asked == 0 and gpus:
        loaded.warnings.append("gpu_layers is 0, but a GPU build of this engine always takes the GPU")
    loaded.placement.CopyFrom(
        pb.Placement(
            gpu_layers=sum(device.layers for device in gpus),
            total_layers=sum(device.layers for device in devices),
            devices=devices,
            reason=reason,
        )
    )
    return loaded
