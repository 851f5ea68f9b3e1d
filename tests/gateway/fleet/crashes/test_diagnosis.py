from dataclasses import replace

import pytest

from backends.markers import COMPUTE_FAILED
from gateway.fleet.crashes.diagnosis import RULES, Evidence, NativeFault, diagnose
from gateway.fleet.launch.launcher import Exit, Inspection

ABORT, KILL = Exit("SIGABRT"), Exit("SIGKILL")
ASSERT = "ggml.c:12: GGML_ASSERT(ne[0] > 0) failed"
METAL_MEMORY = "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
PTX = "libnvidia-ptxjitcompiler.so.570"


def faulted(signal, **facts):
    return Evidence(Exit(signal), fault=NativeFault(signal, "a.so", "dot", ("dot (a.so+0x1)",)), **facts)


CASES = [
    ("node_lost", Evidence(Exit(node_lost=True))),
    ("ptx_compile", Evidence(Exit(), True, native_stack=f"/usr/lib/{PTX}(+0x1)", stuck=Inspection())),
    ("ptx_compile", Evidence(Exit(), True, stuck=Inspection((PTX,)))),
    # The compiler ran earlier, and the load now stands somewhere else.
    ("load_stalled", Evidence(Exit(), True, native_stack="libc.so.6(read)", stuck=Inspection((PTX,)))),
    ("suspended", Evidence(Exit(), True, stuck=Inspection((PTX,), suspended=True))),
    ("stalled", Evidence(Exit(), stuck=Inspection((PTX,)))),
    ("oom_kill", Evidence(Exit("SIGKILL", oom_killed=True))),
    ("killed", Evidence(KILL)),
    ("killed", Evidence(KILL, text="CUDA error: out of memory")),
    ("external_backend", Evidence(KILL, text="The external backend /opt/x died of SIGKILL")),
    ("gpu_out_of_memory", Evidence(ABORT, text="CUDA error: out of memory\nggml-cuda.cu:88: CUDA error")),
    (
        "gpu_out_of_memory",
        Evidence(Exit(), text="allocating 9 MiB on device 0: cudaMalloc failed: out of memory"),
    ),
    ("gpu_out_of_memory", Evidence(Exit(code=1), text=f"error: {METAL_MEMORY}\n{COMPUTE_FAILED}-3")),
    ("compute_failed", Evidence(Exit(code=1), text=f"{COMPUTE_FAILED}-3")),
    ("gpu_lost", Evidence(ABORT, text="CUDA error: unspecified launch failure\nggml-cuda.cu:88: CUDA error")),
    ("gpu_lost", Evidence(ABORT, text="  what():  vk::Queue::submit: ErrorDeviceLost")),
    ("missing_library", Evidence(Exit(code=127), text="libgomp.so.1: cannot open shared object file")),
    ("unknown_architecture", Evidence(Exit(), text="unknown model architecture: 'x{y}'")),
    ("damaged_weights", Evidence(Exit(), text="tensor 'a' data is not within the file bounds")),
    ("out_of_memory", Evidence(ABORT, text="memory allocation of 1342177280 bytes failed")),
    ("out_of_memory", Evidence(Exit(code=127), text="cannot allocate memory for thread-local data: ABORT")),
    ("out_of_memory", Evidence(ABORT, text="libgomp: Out of memory allocating 4096 bytes")),
    ("out_of_memory", Evidence(ABORT, text="terminate called after throwing 'std::bad_alloc'")),
    ("ggml_assert", Evidence(ABORT, text=ASSERT)),
    ("sigill", Evidence(Exit("SIGILL"))),
    ("sigbus", Evidence(Exit("SIGBUS"), files_changed=True)),
    ("sigsegv", Evidence(Exit("SIGSEGV"), text=ASSERT + "\nstill serving" * 30)),
    *((name.lower(), faulted(name)) for name in ("SIGILL", "SIGBUS", "SIGSEGV", "SIGFPE", "SIGABRT")),
    ("ggml_assert", faulted("SIGABRT", text=ASSERT)),
    ("killed", Evidence(Exit("SIGBUS"), sender="process 7", files_changed=True)),
    ("unknown", Evidence(ABORT)),
    ("unknown", Evidence(Exit(code=3), text="goodbye")),
]


@pytest.mark.parametrize(("key", "evidence"), CASES)
def test_evidence_leads_to_its_diagnosis(key, evidence):
    diagnosis = diagnose(evidence)
    assert diagnosis.key == key
    assert diagnosis.cause
    assert diagnosis.remedy


def test_every_rule_has_a_case():
    assert {rule.key for rule in RULES} <= {key for key, _ in CASES}


def test_a_signal_alone_proves_nothing_about_the_cpu():
    diagnosis = diagnose(Evidence(Exit("SIGILL")))
    assert diagnosis.cause == "it left no record of where"
    assert "make install" not in diagnosis.remedy


def test_a_line_of_the_log_does_not_hide_a_fault():
    assert "faulted in dot (a.so+0x1)" in diagnose(faulted("SIGSEGV", text="failed to allocate")).cause


@pytest.mark.parametrize("process", ["whisper", "doctor", "converter"])
def test_a_remedy_names_only_what_that_process_has(process):
    for _, evidence in CASES:
        remedy = diagnose(replace(evidence, process=process)).remedy
        assert not any(key in remedy for key in ("context_size", "gpu_layers", "mmap", "kernels"))
        assert process == "whisper" or not any(words in remedy for words in ("config", "crashes"))
