"""Small C libraries that really fault."""

import subprocess
import sys

import pytest

from tests.support import needs

needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="only glibc tells where a fault was")

# ARM's __builtin_trap is a breakpoint, not an illegal instruction.
_PRELUDE = """
#include <stdlib.h>
#include <string.h>
#ifdef __aarch64__
#define ILLEGAL __asm__ volatile("udf #0")
#else
#define ILLEGAL __builtin_trap()
#endif
"""
# No CPU has both of these.
IMPOSSIBLE_FEATURES = "int ggml_cpu_has_sve(void) { return 1; } int ggml_cpu_has_avx2(void) { return 1; }"


def compile_library(folder, source, *flags, name="libfaulty.so"):
    needs.COMPILER.claim()
    path = folder / name
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", *flags]
    subprocess.run(command, input=_PRELUDE + source, text=True, check=True)
    return path
