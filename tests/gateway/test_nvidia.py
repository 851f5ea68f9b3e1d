"""The driver is a stand-in, with the errors that NVML is reported to give on each kind of machine."""

import sys
from types import SimpleNamespace

import pynvml
import pytest

from gateway import machine, nvidia
from gateway.doctor import build
from gateway.nvidia import CUDA_COMMAND, GpuProblem
from tests.support.native_faults import compile_library

GIB = 1024**3
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
NO_PERMISSION = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
NOT_FOUND = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def card(name, **answers):
    usual = {"Name": name, "UUID": f"GPU-{name}abc", "CudaComputeCapability": (8, 6), "instances": []}
    return usual | {"MemoryInfo": SimpleNamespace(total=8 * GIB, free=GIB)} | answers


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def install(monkeypatch):
    """`install(*cards)` sets the driver up. `cuda` is the Python code that stands for CUDA's answer."""

    def set_up(*cards, visible=None, cuda="raise SystemExit(1)"):
        calls = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "570",
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda index: answer(cards[index]),
            "DeviceGetMaxMigDeviceCount": lambda card: len(card["instances"]),
            "DeviceGetMigDeviceHandleByIndex": lambda card, slot: answer(card["instances"][slot]),
        }
        for fact in ("Name", "UUID", "CudaComputeCapability", "MemoryInfo"):
            calls[f"DeviceGet{fact}"] = lambda card, fact=fact: answer(card[fact])
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)
        monkeypatch.setattr(nvidia, "CUDA_COMMAND", (sys.executable, "-S", "-c", cuda))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    yield set_up
    nvidia._cuda_uuids.cache_clear()


def names():
    return [gpu.name for gpu in machine.gpus()]


@pytest.mark.parametrize(
    ("visible", "expected", "problem"),
    [
        (None, ["0", "1"], None),
        ("1", ["1"], None),
        ("GPU-0", ["0"], None),
        ("1,0", ["1", "0"], None),
        ("1,-1,0", ["1"], None),
        ("", [], GpuProblem.NO_VISIBLE_DEVICE),
    ],
)
def test_only_visible_gpus_count(install, visible, expected, problem):
    install(card("0"), card("1"), visible=visible)
    assert (names(), machine.gpu_problem()) == (expected, problem)


def test_an_index_means_what_it_means_to_cuda(install):
    install(card("slow"), card("fast"), visible="0", cuda="print('fastabc')")
    assert names() == ["fast"]


LIBCUDA = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 1 - ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { for (int n = 0; n < 16; n++) uuid[n] = device; return 0; }
"""


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA's library is found through LD_LIBRARY_PATH")
def test_the_order_is_read_from_cudas_library(install, monkeypatch, tmp_path):
    uuid = "GPU-xxxx-xx-xx-xx-xxxxxx"
    install(card("slow", UUID=uuid.replace("x", "00")), card("fast", UUID=uuid.replace("x", "01")))
    compile_library(tmp_path, LIBCUDA, name="libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(nvidia, "CUDA_COMMAND", CUDA_COMMAND)
    assert names() == ["fast", "slow"]


def test_a_hung_cuda_leaves_the_order_of_the_bus(install, monkeypatch):
    monkeypatch.setattr(nvidia, "CUDA_TIMEOUT_S", 0.05)
    install(card("slow"), card("fast"), cuda="import time; time.sleep(60)")
    assert names() == ["slow", "fast"]


def test_a_lost_card_hides_no_other(install):
    install(LOST, card("1"), card("2"), visible="2")
    assert names() == ["2"]


@pytest.mark.parametrize("fact", ["Name", "UUID", "CudaComputeCapability", "MemoryInfo"])
def test_one_unanswered_question_hides_no_card(install, fact):
    install(card("0", **{fact: LOST}), card("1"))
    _, second = machine.gpus()
    assert second == nvidia.Gpu("1", 8 * GIB, GIB, "8.6", "570")


@pytest.mark.parametrize(
    ("error", "words"),
    [(NOT_SUPPORTED, "uses the machine's RAM"), (NO_PERMISSION, "does not give its memory")],
)
def test_doctor_sees_a_card_without_readable_memory(install, error, words):
    install(card("GB10", MemoryInfo=error))
    assert [gpu.total_bytes for gpu in machine.gpus()] == [0]
    finding = build.driver(machine.gpus(), machine.gpu_problem(), is_expected=True)
    assert finding.status == "ok"
    assert words in repr(finding)


@pytest.mark.parametrize("visible", [None, "0", "MIG-1g", "GPU-H100"])
def test_a_mig_container_gets_its_instance(install, visible):
    instance = card("1g", UUID="MIG-1gabc", CudaComputeCapability=NOT_SUPPORTED)
    install(card("H100", MemoryInfo=NO_PERMISSION, instances=[NOT_FOUND, instance]), visible=visible)
    assert machine.gpus() == [nvidia.Gpu("1g", 8 * GIB, GIB, "8.6", "570")]
