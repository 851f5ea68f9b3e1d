"""The faults are injected by preloading a library that replaces one of ggml's kernels."""

import json
import tempfile

import pytest

from gateway import machine
from gateway.doctor import kernels
from tests.support.native_faults import IMPOSSIBLE_FEATURES, compile_library, needs_glibc
from tests.support.server import llamayard

needs_avx2 = pytest.mark.skipif("avx2" not in machine.cpu_flags(), reason="it names kernels of x86")

# AMX has no kernel for IQ4_NL, so these are used on every CPU with AVX2.
REPACKED = """
void ggml_%s_iq4_nl_8x8_q8_0(int n, float *out, size_t stride, void *x, void *y, int rows, int columns) {
    for (int row = 0; row < rows; row++) for (int column = 0; column < columns; column++) { %s; }
}"""
PLAIN = "void ggml_vec_dot_q5_0_q8_0(void) { ILLEGAL; }"


@pytest.fixture
def inject(tmp_path, monkeypatch):
    return lambda source: monkeypatch.setenv("LD_PRELOAD", str(compile_library(tmp_path, source)))


@pytest.mark.slow
def test_a_sound_build_passes_on_its_fast_paths():
    finding = kernels.examine(1, 240)
    assert finding.status == "ok", finding
    assert "16 weight types" in finding.message
    if "avx2" in machine.cpu_flags():
        held = finding.message.partition(" holds ")[2].replace(";", "").split()
        assert {"Q4_0", "Q4_K", "IQ4_NL"} <= set(held)


@needs_avx2
def test_doctor_places_a_crash_and_finds_the_path_that_causes_it(tmp_path):
    library = compile_library(tmp_path, REPACKED % ("gemm", "ILLEGAL"))
    result = llamayard("doctor", "--json", cwd=tmp_path, env={"LD_PRELOAD": library})
    (finding,) = [each for each in json.loads(result.stdout) if each["check"] == "kernels"]
    assert (finding["status"], result.returncode) == ("error", 1)
    for words in (
        "IQ4_NL weights in CPU_REPACK with a batch of 77 tokens died of SIGILL",
        "in ggml_gemm_iq4_nl_8x8_q8_0 (libfaulty.so+0x",
        "so that path is the cause",
    ):
        assert words in finding["message"]
    for words in (
        "repack: false",
        "2.5 times",
        "make install",
        "make dist",
        'CXXFLAGS="-fno-tree-dse -fno-dse"',
    ):
        assert words in finding["remedy"]


@needs_avx2
@pytest.mark.parametrize(
    ("kernel", "value", "words"),
    [
        ("gemv", '__builtin_nanf("")', "with one token give logits that are not finite"),
        ("gemm", "column", "with a batch of 77 tokens give logits that are "),
    ],
)
def test_wrong_numbers_are_found(inject, kernel, value, words):
    inject(REPACKED % (kernel, f"out[row * stride + column] = {value}"))
    finding = kernels.examine(1, 240)
    assert finding.status == "error"
    assert f"IQ4_NL weights in CPU_REPACK {words}" in finding.message
    assert "so that path is the cause" in finding.message


@needs_glibc
def test_a_crash_on_the_plain_path_is_not_blamed_on_repacking(inject, tmp_path, monkeypatch):
    inject(PLAIN)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    finding = kernels.examine(2, 240)
    assert "Q5_0 weights with one token died of SIGILL" in finding.message
    assert "ggml_vec_dot_q5_0_q8_0" in finding.message
    assert "that path is not the cause" in finding.message
    assert "repack" not in finding.remedy
    assert [path.name for path in tmp_path.iterdir()] == ["libfaulty.so"]


@needs_glibc
def test_a_build_for_another_cpu_is_named_as_such(inject):
    inject(IMPOSSIBLE_FEATURES + PLAIN)
    finding = kernels.examine(1, 240)
    assert "which this CPU lacks" in finding.message
    assert "repack" not in finding.message + finding.remedy


def test_a_trial_that_hangs_has_a_deadline():
    finding = kernels.examine(1, 0.01)
    assert (finding.status, finding.message) == ("error", "A trial process gave no answer in 0.01 s")
