"""The instruction sets that a build of ggml may use, and those that this CPU has."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

# ggml's name for each instruction set, and Linux's.
CPU_FLAGS: Final = {
    **{name: name.lower() for name in ("SSSE3", "AVX", "AVX2", "AVX_VNNI", "F16C", "FMA", "BMI2", "SVE")},
    **{name: name.lower() for name in ("AVX512_VNNI", "AVX512_BF16", "AMX_INT8")},
    "SSE3": "pni",
    "AVX512": "avx512f",
    "AVX512_VBMI": "avx512vbmi",
    "FP16_VA": "asimdhp",
    "DOTPROD": "asimddp",
    "MATMUL_INT8": "i8mm",
}


def cpu_flags(root: Path = Path("/")) -> frozenset[str]:
    """The CPU's instruction sets as Linux names them, such as avx2; empty where unknown."""
    with suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            key, _, words = line.partition(":")
            if key.strip() in ("flags", "Features"):
                return frozenset(words.split())
    return frozenset()


def lacking(features: Iterable[str], flags: frozenset[str]) -> list[str]:
    """Those of a build's features that a CPU is known not to have."""
    return [name for name in features if flags and name in CPU_FLAGS and CPU_FLAGS[name] not in flags]
