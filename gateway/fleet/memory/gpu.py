"""What the gateway knows of GPUs: their free memory, and the devices that a worker has used."""

import asyncio
import functools
import importlib.util
import json
import logging
import math
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from gateway.environment import child_environment

PROBE = (sys.executable, "-P", "-m", "backends.faults", "backends.llama.checks.probe")
PROBE_TIMEOUT_S = 30.0
# Other programs take and free GPU memory, so a load does not go by figures older than this.
FRESH_S = 5.0
_GPU_BACKENDS = ("cuda", "hip", "vulkan", "metal", "sycl", "musa", "opencl", "cann")

log = logging.getLogger(__name__)


@functools.cache
def _is_built_with(backend: str) -> bool:
    """Read from the bindings' files, since the gateway must not load them."""
    package = importlib.util.find_spec("llama_cpp")
    return bool(package and package.origin and any(Path(package.origin).parent.glob(f"lib/*ggml-{backend}*")))


def has_cuda_build() -> bool:
    return _is_built_with("cuda")


def has_gpu_build() -> bool:
    return any(map(_is_built_with, _GPU_BACKENDS))


def probe() -> list[Device] | None:
    """Ask ggml, in a child process. None if that fails."""
    try:
        child = subprocess.run(
            PROBE,
            input=b"",
            capture_output=True,
            env=child_environment(os.environ),
            timeout=PROBE_TIMEOUT_S,
            check=True,
        )
        return [Device(**gpu) for gpu in json.loads(child.stdout.splitlines()[-1])["gpus"]]
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        log.warning("The GPUs' memory could not be read: %s. Run `llamayard doctor`", error)
        return None


class GpuMemory:
    """The GPUs as ggml last reported them, to a probe or to a worker as it loaded.

    `held` gives the placements of the workers that hold memory now.
    """

    def __init__(self, held: Callable[[], list[pb.Placement]], now: Callable[[], float]) -> None:
        self._held, self._now = held, now
        # With the memory that would be free without any worker.
        self._gpus: list[Device] = []
        self._measured_at = -math.inf
        self._probing: asyncio.Task[None] | None = None

    def current(self) -> list[Device]:
        held = self._held() if self._gpus else []
        return [replace(gpu, free_bytes=max(0, gpu.free_bytes - _bytes_on(gpu, held))) for gpu in self._gpus]

    def note_load(self, loaded: pb.Loaded, started_at: float) -> None:
        if loaded.gpus:
            gpus = [Device(g.name, "", True, g.free_bytes, g.total_bytes, g.shares_ram) for g in loaded.gpus]
            self._record(gpus, [each for each in self._held() if each is not loaded.placement])
            self._measured_at = started_at

    async def measure(self) -> None:
        if (gpus := await asyncio.to_thread(probe)) is not None:
            self._record(gpus, self._held())
        self._measured_at = self._now()

    def is_fresh(self, at: float, on_measured: Callable[[], None]) -> bool:
        """Whether the figures will do for a load that was asked for `at`. If not, this has them measured."""
        if not self._gpus or self._measured_at >= at - FRESH_S:
            return True
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self.measure())
            self._probing.add_done_callback(lambda _: on_measured())
        return False

    def _record(self, gpus: Iterable[Device], held: list[pb.Placement]) -> None:
        # Metal counts only the memory of the process that asks, so the sum may exceed the total.
        self._gpus = [
            replace(gpu, free_bytes=min(gpu.total_bytes, gpu.free_bytes + _bytes_on(gpu, held)))
            for gpu in gpus
        ]


def _bytes_on(gpu: Device, placements: Iterable[pb.Placement]) -> int:
    return sum(gpu_bytes(placement, [gpu.name]) for placement in placements)


def gpu_bytes(placement: pb.Placement, names: Collection[str]) -> int:
    devices = [device for device in placement.devices if device.name in names]
    return sum(device.weights_bytes + device.kv_bytes + device.compute_bytes for device in devices)


def device_name(placement: pb.Placement) -> str:
    """Such as CPU, CUDA0 or CUDA0+CPU: the devices that run layers."""
    names = [device.name for device in placement.devices if device.layers]
    return "+".join(names or [device.name for device in placement.devices]) or "CPU"
