"""Compiles the attention kernel. The install scripts run this too, so it needs only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Final

FOLDER: Final = Path(__file__).resolve().parent
SOURCES: Final = FOLDER / "csrc"
NAME: Final = "libllamayard-attention"
# The instruction sets of each architecture, best first, and the flags that each is compiled with.
_AVX2: Final = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mpopcnt")
INSTRUCTION_SETS: Final[dict[str, dict[str, tuple[str, ...]]]] = {
    "x86_64": {"avx512": (*_AVX2, "-mavx512f"), "avx2": _AVX2},
    "aarch64": {"neon": ()},
    "arm64": {"neon": ()},
}
# CXXFLAGS is left out: -march=native would tie a wheel to one CPU, and -ffast-math would break the masks.
FLAGS: Final = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti"),
)
_TIMEOUT_S: Final = 600


class BuildError(Exception):
    pass


def instruction_sets() -> dict[str, tuple[str, ...]]:
    return INSTRUCTION_SETS.get(platform.machine(), {})


def library_name() -> str:
    """It holds a hash of the sources and flags, so that a library from before a `git pull` is not loaded."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr((FLAGS, instruction_sets())).encode() + b"".join(sources))
    return f"{NAME}-{key.hexdigest()[:12]}.so"


def build(folder: Path = FOLDER) -> Path:
    """The library in this folder, compiled now unless it is there. Raises BuildError."""
    library = folder / library_name()
    if library.is_file():
        return library
    if not instruction_sets():
        raise BuildError(f"it has no code for {platform.machine()} CPUs")
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS]
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=f"{NAME}-") as scratch:
            objects = {name: Path(scratch, f"{name}.o") for name in instruction_sets()}
            for name, flags in instruction_sets().items():
                source = SOURCES / "attention.cpp"
                _run(*compiler, *flags, f"-DKERNEL={name}", "-c", source, "-o", objects[name])
            draft = Path(scratch, library.name)
            _run(*compiler, "-shared", SOURCES / "hook.cpp", *objects.values(), "-o", draft)
            draft.replace(library)
        for older in set(folder.glob(f"{NAME}-*.so")) - {library}:
            older.unlink(missing_ok=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    return library


def try_build(folder: Path = FOLDER) -> Path | None:
    """As `build`, but a failure is only printed, since llamayard runs without the library."""
    try:
        return build(folder)
    except BuildError as error:
        print(
            f"The attention kernel was not built, so ggml's slower one will serve: {error}", file=sys.stderr
        )
        return None


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    if result.returncode:
        raise BuildError(f"{command[0]} exited with {result.returncode}\n{result.stderr[:2000]}".strip())


if __name__ == "__main__":
    if not (built := try_build()):
        sys.exit(1)
    print(f"The attention kernel is {built}. Models use it from their next load.")
