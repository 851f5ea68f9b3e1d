"""The NVIDIA devices that a worker would see. NVML describes them, and CUDA picks and orders them."""

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from gateway.environment import child_environment

CUDA_COMMAND = (sys.executable, "-P", "-m", "backends.cuda_devices")
# cuInit waits for ever on a card that has hung.
CUDA_TIMEOUT_S = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    # The device's own memory. Both are 0 if it has none, or if the driver will not say.
    total_bytes: int
    free_bytes: int
    # Such as "8.6"; empty if the driver will not say.
    compute_capability: str
    driver_version: str
    # It uses the machine's RAM, as on a DGX Spark.
    shares_ram: bool = False


class GpuProblem(Enum):
    """Why this process sees no NVIDIA device."""

    NO_DRIVER = auto()
    NO_VISIBLE_DEVICE = auto()


@dataclass(frozen=True, slots=True)
class _Device:
    """A card or one of its MIG instances."""

    card_index: int
    card_uuid: str
    uuid: str
    gpu: Gpu


def probe_gpus() -> tuple[list[Gpu], GpuProblem | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return [], GpuProblem.NO_DRIVER
    try:
        devices = _Nvml(pynvml).devices()
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    found = [device.gpu for device in _visible(devices)]
    return found, None if found else GpuProblem.NO_VISIBLE_DEVICE


class _Nvml:
    """Any one question may fail, and then costs only its own answer."""

    def __init__(self, pynvml: Any) -> None:
        self._nvml = pynvml

    def _ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        try:
            return question(*arguments)
        except self._nvml.NVMLError as error:
            log.debug("The NVIDIA driver did not answer %s: %s", question.__name__, error)
            return None

    def devices(self) -> list[_Device]:
        nvml, found = self._nvml, []
        for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0):
            if (card := self._ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
                continue
            card_uuid = self._ask(nvml.nvmlDeviceGetUUID, card) or ""
            for handle in self._mig_instances(card) or [card]:
                uuid = self._ask(nvml.nvmlDeviceGetUUID, handle) or ""
                found.append(_Device(index, card_uuid, uuid, self._describe(card, handle)))
        return found

    def _mig_instances(self, card: object) -> list[object]:
        """A container that was given an instance may read its memory, but not the card's."""
        nvml = self._nvml
        slots = range(self._ask(nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
        handles = (self._ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
        return [handle for handle in handles if handle is not None]

    def _describe(self, card: object, handle: object) -> Gpu:
        nvml = self._nvml
        total, free, shares_ram = 0, 0, False
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        except nvml.NVMLError as error:
            shares_ram = error.value == nvml.NVML_ERROR_NOT_SUPPORTED
        capability = self._ask(nvml.nvmlDeviceGetCudaComputeCapability, card) or ()
        name = self._ask(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
        driver = self._ask(nvml.nvmlSystemGetDriverVersion) or "of unknown version"
        return Gpu(name, total, free, ".".join(map(str, capability)), driver, shares_ram)


def _visible(devices: list[_Device]) -> list[_Device]:
    """NVML lists every device in the order of the bus. CUDA puts the fastest first, by a rule of its own."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A UUID is GPU-... or MIG-... in NVML.
    by_uuid = {device.uuid.partition("-")[2]: device for device in devices}
    uuids = _cuda_uuids(listed) if len(devices) > 1 else ()
    if uuids and all(uuid in by_uuid for uuid in uuids):
        return [by_uuid[uuid] for uuid in uuids]
    return devices if listed is None else _named(devices, listed)


@functools.cache
def _cuda_uuids(_listed: str | None) -> tuple[str, ...]:
    """Empty if CUDA does not answer. A child asks, since CUDA cannot be unloaded or interrupted."""
    try:
        answer = subprocess.run(
            CUDA_COMMAND,
            env=child_environment(os.environ),
            capture_output=True,
            text=True,
            timeout=CUDA_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.debug("CUDA did not list its devices: %s", error)
        return ()
    return tuple(answer.stdout.split())


def _named(devices: list[_Device], listed: str) -> list[_Device]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: in its order, up to the first entry that names no device."""
    found: list[_Device] = []
    for word in map(str.strip, listed.split(",")):
        device = next((device for device in devices if _names(word, device)), None)
        if device is None or device in found:
            break
        found.append(device)
    return found


def _names(word: str, device: _Device) -> bool:
    is_prefix = device.uuid.startswith(word) or device.card_uuid.startswith(word)
    return word == str(device.card_index) or (bool(word) and is_prefix)
