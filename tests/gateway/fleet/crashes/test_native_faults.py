"""Real faults in real processes, from the signal to the words."""

import subprocess
import sys

import pytest

from gateway import machine
from gateway.fleet.crashes.postmortem import examine_child
from tests.support.native_faults import IMPOSSIBLE_FEATURES, compile_library, needs_glibc

pytestmark = needs_glibc

KERNEL = "static void kernel(void) { ILLEGAL; }"
PLAIN = KERNEL + "void work(void) { kernel(); }"
AT_LOAD = KERNEL + "__attribute__((constructor)) static void prepare(void) { kernel(); }"
PARALLEL = (
    KERNEL
    + """void work(void) {
    #pragma omp parallel num_threads(4)
    if (omp_get_thread_num() %s) kernel();
}"""
)
WORK = "ctypes.CDLL(sys.argv[1]).work()"


def death_of(code, *arguments):
    script = f"import ctypes, os, signal, sys\nfrom backends import faults\nfaults.install()\n{code}"
    command = [sys.executable, "-c", script, *arguments]
    child = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return examine_child("llama", child.returncode, child.stderr, machine.oom_kills())


@pytest.mark.parametrize(
    "source",
    [PLAIN, AT_LOAD, *(f"#include <omp.h>\n{PARALLEL % which}" for which in ("== 1", ">= 0"))],
    ids=["plain", "at load", "one OpenMP thread", "all OpenMP threads"],
)
def test_a_static_function_is_named_and_the_cpu_is_not_blamed(tmp_path, source):
    diagnosis, fault = death_of(WORK, compile_library(tmp_path, source, "-fopenmp"))
    assert (fault.signal, fault.library, fault.function) == ("SIGILL", "libfaulty.so", "kernel")
    assert "died of SIGILL: it met an illegal instruction in kernel (libfaulty.so+0x" in diagnosis.cause
    assert "lacks" not in diagnosis.cause
    assert "make install" not in diagnosis.remedy


def test_a_cxx_name_is_given_as_in_the_source(tmp_path):
    source = 'static void kernel(void) __asm__("_ZN4ggml3amxL4gemmIL9ggml_type8EEEvPf.isra.0");' + PLAIN
    assert death_of(WORK, compile_library(tmp_path, source))[1].function == "ggml::amx::gemm<(ggml_type)8>"


def test_a_stripped_library_gives_an_offset_and_the_nearest_name(tmp_path):
    _, named = death_of(WORK, compile_library(tmp_path, PLAIN))
    diagnosis, fault = death_of(WORK, compile_library(tmp_path, PLAIN, "-s"))
    assert (fault.library, fault.function) == ("libfaulty.so", "")
    assert named.frames[0] == f"kernel ({fault.frames[0]})"
    assert f"in {fault.frames[0]}, under work (libfaulty.so+0x" in diagnosis.cause


def test_a_library_that_was_replaced_lends_no_names(tmp_path):
    other = compile_library(tmp_path, PLAIN.replace("kernel", "innocent"), name="new.so")
    code = "library = ctypes.CDLL(sys.argv[1]); os.replace(sys.argv[2], sys.argv[1]); library.work()"
    _, fault = death_of(code, compile_library(tmp_path, PLAIN), other)
    assert (fault.library, fault.function) == ("libfaulty.so", "")


@pytest.mark.parametrize(("source", "flags"), [(PLAIN, []), (AT_LOAD, ["-s"])])
def test_the_cpu_is_blamed_for_what_the_build_uses_and_it_lacks(tmp_path, source, flags):
    diagnosis, fault = death_of(WORK, compile_library(tmp_path, IMPOSSIBLE_FEATURES + source, *flags))
    absent = [name for name in ("AVX2", "SVE") if name.lower() not in machine.cpu_flags()]
    assert list(fault.lacking) == absent
    assert f"uses {', '.join(absent)}, which this CPU lacks" in diagnosis.cause
    assert "make install" in diagnosis.remedy


@pytest.mark.parametrize(
    ("body", "key", "words"),
    [
        ("*(volatile int *)8 = 0;", "sigsegv", "in kernel (libfaulty.so+"),
        ("char *volatile text = 0; volatile int size = strlen(text);", "sigsegv", "under kernel (libfaulty"),
        ("volatile char room[999]; room[0] = 1; kernel();", "sigsegv", "in kernel (libfaulty.so+"),
        ("abort();", "sigabrt", "gave up in kernel (libfaulty.so+"),
    ],
)
def test_other_faults_are_placed_too(tmp_path, body, key, words):
    source = IMPOSSIBLE_FEATURES + PLAIN.replace("ILLEGAL;", body)
    diagnosis, fault = death_of(WORK, compile_library(tmp_path, source))
    assert (diagnosis.key, fault.lacking) == (key, ())
    assert words in diagnosis.cause


@pytest.mark.parametrize("name", ["ILL", "SEGV", "BUS", "ABRT", "FPE"])
def test_a_signal_from_outside_is_no_fault(name):
    code = f"print('std::bad_alloc', file=sys.stderr); os.system(f'kill -{name} {{os.getpid()}}')"
    diagnosis, fault = death_of(code)
    assert (diagnosis.key, fault) == ("killed", None)
    assert f"died of SIG{name}: another process sent it that signal (process " in diagnosis.cause


def test_a_signal_that_a_process_raises_is_no_fault():
    diagnosis, fault = death_of("signal.raise_signal(signal.SIGILL)")
    assert (diagnosis.cause, fault) == ("died of SIGILL: it raised that signal itself", None)
