"""Compiles the dependencies that are native code, with our CMake options.

pip's own cache ignores build flags, the CPU and the GPU, and a wheel that is native to one machine can
die on another, so compiled wheels are cached here under a key that covers all three.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from scripts.build_types import GPUS, output_of
from scripts.project import ROOT, Venv, digest

CACHE: Final = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamayard/wheels"

# Package: its CMake project, the file of ours that the project includes, and its flags for a portable build.
COMPILED: Final = {
    "llama-cpp-python": (
        "llama.cpp",
        "llama.cmake",
        # One set of kernels for each CPU generation, beside the libraries that pick the best at run time.
        "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON"
        " -DCMAKE_INSTALL_BINDIR=llama_cpp/lib",
    ),
    "stable-diffusion-cpp-python": ("stable-diffusion", "diffusion.cmake", "-DGGML_NATIVE=OFF"),
}
_ENVIRONMENT: Final = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAARCHS", "CUDAHOSTCXX")
_FILES_DONE: Final = re.compile(r"\s*\[(\d+)/(\d+)\] ")


class CompileError(Exception):
    pass


def package_of(requirement: str) -> str:
    return requirement.partition("==")[0]


def cpu_identity() -> str:
    if sys.platform == "darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())


def cmake_flags(package: str, build_type: str, portable: bool) -> str:
    gpu = GPUS.get(build_type)
    flags = [
        COMPILED[package][2] if portable else "",
        gpu.cmake_flag if gpu else "",
        os.environ.get("CMAKE_ARGS"),
    ]
    return " ".join(filter(None, flags))


def cache_folder(requirement: str, build_type: str, portable: bool) -> Path:
    package = package_of(requirement)
    key = digest(
        requirement,
        cmake_flags(package, build_type, portable),
        [(ROOT / "scripts" / name).read_text() for name in (COMPILED[package][1], "ggml.cmake")],
        [os.environ.get(name) for name in _ENVIRONMENT],
        platform.machine() if portable else cpu_identity(),
        platform.libc_ver(),
        sys.version_info[:2],
        GPUS[build_type].identity() if build_type in GPUS else None,
    )
    return CACHE / f"{package}-{build_type}-{key}"


def wheel(venv: Venv, requirement: str, build_type: str, *, portable: bool = False) -> Path:
    """The wheel of a pinned requirement, compiled now unless the cache has it. Raises CompileError."""
    folder = cache_folder(requirement, build_type, portable)
    if not folder.is_dir():
        _require_tools(build_type)
        _compile(venv, requirement, build_type, portable, folder)
    return next(folder.glob("*.whl"))


def _require_tools(build_type: str) -> None:
    source = "`apt install build-essential`, `dnf install gcc-c++` or `xcode-select --install`"
    for name, default in (("CC", "cc"), ("CXX", "c++")):
        if not shutil.which(tool := shlex.split(os.environ.get(name) or default)[0]):
            sys.exit(f"The compiler `{tool}` is not on PATH. Get it with {source}, then run this again.")
    if (gpu := GPUS.get(build_type)) and not gpu.compiler_path():
        sys.exit(
            f"BUILD_TYPE={build_type} needs `{gpu.compiler}`. Install {gpu.toolkit}, then run this again."
        )


def _compile(venv: Venv, requirement: str, build_type: str, portable: bool, folder: Path) -> None:
    package = package_of(requirement)
    project, include, _ = COMPILED[package]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    log = Path(f"{folder}.log")
    CACHE.mkdir(parents=True, exist_ok=True)
    print(f"Compiling {requirement} on {cores} cores. It takes minutes, once. The log is {log}")
    include_flag = shlex.quote(f"-DCMAKE_PROJECT_{project}_INCLUDE={ROOT / 'scripts' / include}")
    env = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(cores),
        **os.environ,
        **(GPUS[build_type].environment() if build_type in GPUS else {}),
        "CMAKE_ARGS": f"{cmake_flags(package, build_type, portable)} {include_flag}",
        "NINJA_STATUS": "[%f/%t] ",
        # CMake installs a second copy of every library there, which nothing loads.
        "SKBUILD_WHEEL_EXCLUDE": "/lib;/lib64",
        # A crash report names the function that faulted only if its symbol is there.
        "SKBUILD_INSTALL_STRIP": "false",
    }
    command = [*venv.pip, "wheel", "-v", "--no-deps", "--no-cache-dir", "--no-binary", package]
    with tempfile.TemporaryDirectory(dir=CACHE, prefix=f"{folder.name}.") as scratch:
        draft = Path(scratch, "wheel")
        with subprocess.Popen(
            [*command, "-w", draft, requirement],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as build:
            _follow(build.stdout or (), log)
        if build.returncode:
            tail = "\n".join(line[:300] for line in log.read_text().splitlines()[-30:])
            raise CompileError(f"{tail}\nCompiling {requirement} failed. The whole log is in {log}")
        # Another run may have finished first.
        if not folder.is_dir():
            draft.replace(folder)


def _follow(lines: Iterable[str], log: Path) -> None:
    """Copy the build's output to its log, and show Ninja's count of files."""
    in_place = sys.stdout.isatty()
    started = shown = time.monotonic()
    with log.open("w", buffering=1) as file:
        for line in lines:
            file.write(line)
            if not (count := _FILES_DONE.match(line)):
                continue
            is_last, now = count[1] == count[2], time.monotonic()
            if in_place or is_last or now - shown > 15:
                shown = now
                end = "\r" if in_place and not is_last else "\n"
                print(f"  {count[1]} of {count[2]} files, {now - started:.0f} s", end=end)
