"""Whether the build of llama.cpp suits this CPU, this driver and these GPUs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from backends.instructions import CPU_FLAGS, lacking
from gateway.doctor.finding import Finding
from gateway.doctor.probe import Probe
from gateway.machine import ROOT
from gateway.nvidia import Gpu, GpuProblem
from gateway.units import format_bytes

# A build without one of these is several times slower. Other instructions gain only a few per cent.
_WORTH_A_REBUILD: Final = ("AVX2", "DOTPROD")
_REBUILD: Final = "Build again on this machine with `make install`, or use the container image"
_REBUILD_FOR_CUDA: Final = (
    "Build on this machine with `make install BUILD_TYPE=cublas`, or use the CUDA image"
)
_NVIDIA: Final = "0x10de"
_DISPLAY_CLASS: Final = "0x03"


def against_cpu(probe: Probe, cpu_flags: frozenset[str]) -> Finding:
    """`cpu_flags` is empty where the system does not list them."""
    build = f"llama-cpp-python {probe.version}"
    if not any(device.name == "CPU" for device in probe.devices):
        return Finding.error("build", f"{build} has no kernels that run on this CPU", _REBUILD)
    used = [name for name in probe.features if name in CPU_FLAGS]
    if missing := lacking(used, cpu_flags):
        cause = f"{build} uses {', '.join(missing)}, which this CPU lacks; a worker can die of SIGILL"
        return Finding.error("build", cause, _REBUILD)
    if unused := [name for name in _WORTH_A_REBUILD if CPU_FLAGS[name] in cpu_flags and name not in used]:
        cause = f"{build} does not use this CPU's {', '.join(unused)}, so it runs slower than it could"
        return Finding.warning("build", cause, _REBUILD)
    return Finding.ok("build", f"{build} runs on this CPU" + (f", with {' '.join(used)}" if used else ""))


def has_nvidia_card(root: Path = ROOT) -> bool:
    """Look on the PCI bus, which lists a card even when it has no driver."""
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def driver(gpus: Sequence[Gpu], problem: GpuProblem | None, is_expected: bool) -> Finding:
    """`is_expected` says that the bus or the build points to an NVIDIA GPU."""
    if gpus:
        names = ", ".join(f"{gpu.name} ({_memory_of(gpu)})" for gpu in gpus)
        return Finding.ok("driver", f"NVIDIA driver {gpus[0].driver_version} sees {names}")
    if problem is GpuProblem.NO_VISIBLE_DEVICE:
        remedy = "Check CUDA_VISIBLE_DEVICES; give a container its GPUs with `--gpus all`"
        return Finding.warning("driver", "The NVIDIA driver shows this process no device", remedy)
    if is_expected:
        remedy = "Install it; a container also needs the NVIDIA Container Toolkit and `--gpus all`"
        return Finding.warning("driver", "There is no NVIDIA driver, so no model can use CUDA", remedy)
    return Finding.ok("driver", "no NVIDIA card, so no driver is needed")


def _memory_of(gpu: Gpu) -> str:
    if gpu.shares_ram:
        return "uses the machine's RAM"
    return format_bytes(gpu.total_bytes) if gpu.total_bytes else "the driver does not give its memory"


def against_gpus(probe: Probe, gpus: Sequence[Gpu], is_cuda_build: bool) -> Iterator[Finding]:
    for device in probe.gpus:
        memory = f"{format_bytes(device.free_bytes)} of {format_bytes(device.total_bytes)} free"
        yield Finding.ok("gpu", f"{device.name}: {device.description}, {memory}")
    if probe.gpus:
        archs = [int(arch) for arch in re.findall(r"\d+", probe.features.get("ARCHS", ""))]
        yield from filter(
            None, (_missing_code(gpu, archs) for gpu in gpus if archs and gpu.compute_capability)
        )
    elif gpus and is_cuda_build:
        lines = [line.strip() for line in probe.log.splitlines() if re.search("cuda.*fail", line, re.I)]
        cause = "The driver sees a GPU, but this CUDA build cannot open it" + (
            f" ({lines[0]})" if lines else ""
        )
        yield Finding.error("gpu", cause, "Update the driver, or build with an older CUDA toolkit")
    elif gpus:
        cause = f"This build has no GPU support, so the {gpus[0].name} stays idle"
        yield Finding.warning("gpu", cause, _REBUILD_FOR_CUDA)
    else:
        yield Finding.ok("gpu", "none in use; models run on the CPU")


def _missing_code(gpu: Gpu, archs: Sequence[int]) -> Finding | None:
    """Machine code runs on later GPUs of its own major version; PTX is compiled for any later GPU."""
    major, minor = map(int, gpu.compute_capability.split("."))
    older = [arch for arch in archs if arch <= major * 100 + minor * 10]
    cause = f"This build has no code for the {gpu.name} (compute capability {gpu.compute_capability})"
    if not older:
        return Finding.error("gpu", cause, _REBUILD_FOR_CUDA)
    if max(older) // 100 != major:
        return Finding.warning(
            "gpu", f"{cause}, so a load may spend minutes compiling PTX", _REBUILD_FOR_CUDA
        )
    return None
