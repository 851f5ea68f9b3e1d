"""Looks for whatever would stop or slow a server on this machine, before a request finds it."""

from collections.abc import Iterator

from gateway import machine
from gateway.doctor import attention, build, fallback, host, kernels, models
from gateway.doctor.finding import Finding
from gateway.doctor.probe import ProbeFailed, run_probe
from gateway.fleet.memory.gpu import has_cuda_build
from gateway.settings import Settings

__all__ = ["Finding", "examine"]


def examine(settings: Settings) -> Iterator[Finding]:
    """Yield each finding. Nothing is changed or downloaded, and no installed model is loaded."""
    probe = None
    try:
        probe = run_probe(settings.load_timeout_s)
    except ProbeFailed as failure:
        yield Finding.error("build", f"llama.cpp does not start: {failure.cause}", failure.remedy)
    else:
        yield (suitability := build.against_cpu(probe, machine.cpu_flags()))
        if suitability.status != "error":
            yield kernels.examine(machine.cpu_threads(), settings.load_timeout_s)
            yield attention.examine(settings.load_timeout_s)
    yield from fallback.examine(settings)
    gpus = machine.gpus()
    yield build.driver(gpus, machine.gpu_problem(), has_cuda_build() or build.has_nvidia_card())
    if probe:
        yield from build.against_gpus(probe, gpus, has_cuda_build())
    memory = machine.memory()
    yield host.threads(settings.threads, machine.cpu_threads(), machine.cpu_quota())
    yield host.memory(memory)
    yield from host.folders(settings)
    yield from host.port(settings)
    yield from models.examine(settings, probe, memory)
