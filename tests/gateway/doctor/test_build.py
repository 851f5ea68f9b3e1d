import sys

import pytest

from backends.llama.device import Device
from gateway import machine
from gateway.doctor import build, probe
from gateway.doctor.probe import Probe, ProbeFailed, run_probe
from gateway.nvidia import Gpu, GpuProblem
from tests.support.native_faults import IMPOSSIBLE_FEATURES, compile_library, needs_glibc

CPU = Device("CPU", "a CPU", False, 1, 1)
CUDA = Device("CUDA0", "RTX 3090", True, 2**34, 2**34)
HASWELL = "CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | BMI2 = 1 | OPENMP = 1 | "


def card(capability="8.6"):
    return Gpu("RTX 3090", 2**34, 2**34, capability, "550.1")


def test_the_real_build_suits_this_cpu():
    finding = build.against_cpu(run_probe(240), machine.cpu_flags())
    assert finding.status != "error", finding


@pytest.mark.parametrize(
    ("code", "timeout_s", "cause", "remedy"),
    [
        ("import signal; signal.raise_signal(signal.SIGILL)", 60, "died of SIGILL", "make install"),
        ("import ctypes; ctypes.CDLL('libnonesuch.so')", 60, "libnonesuch.so", "make install"),
        ("raise SystemExit('odd words')", 60, "exited with code 1 (odd words)", "make install"),
        ("import time; time.sleep(60)", 0.2, "no answer in 0.2 s", "LOAD_TIMEOUT"),
    ],
)
def test_a_probe_that_dies_or_hangs_is_diagnosed(monkeypatch, tmp_path, code, timeout_s, cause, remedy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(probe, "COMMAND", (sys.executable, "-c", code))
    with pytest.raises(ProbeFailed) as failure:
        run_probe(timeout_s)
    assert cause in failure.value.cause
    assert remedy in failure.value.remedy


@needs_glibc
@pytest.mark.parametrize("features", ["", IMPOSSIBLE_FEATURES])
def test_a_build_that_dies_as_it_loads_is_compared_with_the_cpu(monkeypatch, tmp_path, features):
    source = features + "__attribute__((constructor)) static void prepare(void) { ILLEGAL; }"
    compile_library(tmp_path, source, name="libllama.so")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    with pytest.raises(ProbeFailed) as failure:
        run_probe(60)
    assert "illegal instruction in prepare (libllama.so+0x" in failure.value.cause
    assert ("this CPU lacks" in failure.value.cause) == bool(features)


@pytest.mark.parametrize(
    ("info", "devices", "flags", "status", "words"),
    [
        (HASWELL, (CPU,), "pni avx avx2 bmi2 avx512f", "ok", "SSE3 AVX AVX2 BMI2"),
        (HASWELL, (CPU,), "", "ok", "runs on this CPU"),
        (HASWELL, (CPU,), "pni avx", "error", "uses AVX2, BMI2, which this CPU lacks"),
        ("CPU : SSE3 = 1 |", (CPU,), "pni avx avx2", "warning", "does not use this CPU's AVX2"),
        ("CPU : NEON = 1 | DOTPROD = 1 |", (CPU,), "asimd", "error", "uses DOTPROD"),
        ("", (), "pni", "error", "no kernels"),
    ],
)
def test_the_build_against_the_cpu(info, devices, flags, status, words):
    finding = build.against_cpu(Probe("1", info, devices), frozenset(flags.split()))
    assert (finding.status, bool(finding.remedy)) == (status, status != "ok")
    assert words in finding.message


@pytest.mark.parametrize(
    ("archs", "devices", "gpus", "status", "words"),
    [
        ("", (CPU,), [], "ok", "run on the CPU"),
        ("", (CPU,), [card()], "warning", "no GPU support"),
        ("800", (CPU,), [card()], "error", "cannot open it (ggml_cuda_init: failed"),
        ("750,800", (CUDA, CPU), [card()], "ok", "CUDA0: RTX 3090"),
        ("610,750", (CUDA, CPU), [card()], "warning", "compiling PTX"),
        ("890,900", (CUDA, CPU), [card()], "error", "no code for the RTX 3090"),
        ("900,1200", (CUDA, CPU), [card("12.1")], "ok", "CUDA0"),
    ],
)
def test_the_build_against_the_gpu(archs, devices, gpus, status, words):
    info = f"CUDA : ARCHS = {archs} | {HASWELL}" if archs else HASWELL
    found = Probe("1", info, devices, log="ggml_cuda_init: failed to initialize CUDA: driver is too old")
    *_, last = build.against_gpus(found, gpus, is_cuda_build=bool(archs))
    assert (last.status, bool(last.remedy)) == (status, status != "ok")
    assert words in last.message


@pytest.mark.parametrize(
    ("gpus", "problem", "is_expected", "status", "words"),
    [
        ([card()], None, True, "ok", "550.1"),
        ([], GpuProblem.NO_DRIVER, False, "ok", "no NVIDIA card"),
        ([], GpuProblem.NO_DRIVER, True, "warning", "Container Toolkit"),
        ([], GpuProblem.NO_VISIBLE_DEVICE, False, "warning", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_driver(gpus, problem, is_expected, status, words):
    finding = build.driver(gpus, problem, is_expected)
    assert finding.status == status
    assert words in finding.message + finding.remedy


@pytest.mark.parametrize(("kind", "is_gpu"), [("0x030200", True), ("0x040300", False)])
def test_a_card_shows_on_the_bus(tmp_path, kind, is_gpu):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text(f"{kind}\n")
    assert build.has_nvidia_card(tmp_path) == is_gpu
