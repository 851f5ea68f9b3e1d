"""The kernel against a float64 reference, for each instruction set. properties.cpp has the cases."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from backends.instructions import cpu_flags
from backends.llama.attention import build
from tests.support import needs

CASES = Path(__file__).with_name("properties.cpp")
X86 = build.INSTRUCTION_SETS["x86_64"]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the cases use pthread barriers")
needs_avx2 = pytest.mark.skipif("avx2" not in cpu_flags(), reason="needs a CPU with AVX2")


def check(folder, name, flags, seeds, compiler="c++", emulator=()):
    needs.COMPILER.claim()
    program, sources = folder / "properties", (CASES, build.SOURCES / "attention.cpp")
    options = (*build.FLAGS, *flags, f"-DKERNEL={name}", f"-I{build.SOURCES}", "-pthread")
    subprocess.run([compiler, *options, *sources, "-o", program], check=True)
    result = subprocess.run(
        [*emulator, program, str(seeds.start), str(len(seeds))], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(seeds)} cases" in result.stdout


@needs_avx2
def test_avx2(tmp_path):
    check(tmp_path, "avx2", X86["avx2"], range(600))


@needs_avx2
def test_avx512_or_its_sixteen_lanes_in_avx2(tmp_path):
    flags = (
        X86["avx512"] if "avx512f" in cpu_flags() else (*X86["avx2"], "-DSIXTEEN_LANES", "-Wno-psabi", "-O1")
    )
    check(tmp_path, "avx512", flags, range(600, 800))


def test_neon(tmp_path):
    if platform.machine() == "aarch64":
        check(tmp_path, "neon", (), range(600))
    elif shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR):
        check(tmp_path, "neon", ("-static",), range(800, 840), CROSS_COMPILER, [EMULATOR])
    else:
        pytest.skip(f"needs {CROSS_COMPILER} and {EMULATOR}")


@needs_avx2
def test_under_the_address_sanitizer(tmp_path):
    check(tmp_path, "avx2", (*X86["avx2"], "-O1", "-fsanitize=address"), range(1000, 1200))
