"""Sets up .venv: compiles the native libraries for this machine, then installs llamayard.

Standard library only. pip's own cache ignores build flags and the CPU, and a wheel that is native to
one CPU can die of SIGILL on another, so compiled wheels are cached here under a key that covers both.
"""

import argparse
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("llamayard needs Python 3.11 or newer. Name one: make install PYTHON=python3.12")

import tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PIP = [str(VENV / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamayard/wheels"

# Package: the CMake variable and the file that leave out what llamayard does not use.
COMPILED = {
    "llama-cpp-python": ("CMAKE_PROJECT_llama.cpp_INCLUDE", "lean.cmake"),
    "stable-diffusion-cpp-python": ("CMAKE_PROJECT_INCLUDE", "lean-diffusion.cmake"),
}
# Build type: its CMake flags, and the tool that it needs with where that comes from.
BUILD_TYPES = {
    "cpu": ("", None),
    "cublas": ("-DGGML_CUDA=ON", ("nvcc", "the CUDA toolkit")),
    "metal": ("-DGGML_METAL=ON", ("xcrun", "Xcode's command line tools")),
    "vulkan": ("-DGGML_VULKAN=ON", ("glslc", "the Vulkan SDK")),
    "hipblas": ("-DGGML_HIP=ON", ("hipcc", "ROCm")),
}


def cpu_identity() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def require_tools(build_type: str) -> None:
    source = "`apt install build-essential`, `dnf install gcc-c++` or `xcode-select --install`"
    compilers = [
        (shlex.split(os.environ.get(name) or default)[0], source)
        for name, default in (("CC", "cc"), ("CXX", "c++"))
    ]
    for tool, origin in filter(None, [*compilers, BUILD_TYPES[build_type][1]]):
        if not shutil.which(tool):
            sys.exit(f"The compiler `{tool}` is not on PATH. Get it from {origin}, then run this again.")


def native_wheel(requirement: str, build_type: str) -> Path:
    """The wheel of a pinned requirement, compiled now unless the cache has it."""
    package = requirement.partition("==")[0]
    variable, name = COMPILED[package]
    lean = ROOT / "scripts" / name
    flags = f"{BUILD_TYPES[build_type][0]} {os.environ.get('CMAKE_ARGS', '')}".strip()
    machine = (cpu_identity(), platform.libc_ver(), sys.version_info[:2])
    folder = CACHE / f"{package}-{build_type}-{digest(requirement, flags, lean.read_text(), machine)}"
    if not folder.is_dir():
        require_tools(build_type)
        compile_wheel(requirement, f"{flags} -D{variable}={shlex.quote(str(lean))}", folder)
    return next(folder.glob("*.whl"))


def compile_wheel(requirement: str, flags: str, folder: Path) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    draft, log = Path(f"{folder}.{os.getpid()}"), Path(f"{folder}.log")
    CACHE.mkdir(parents=True, exist_ok=True)
    print(f"Compiling {requirement} for this machine on {cores} cores. It takes minutes, once. Log: {log}")
    package = requirement.partition("==")[0]
    command = [
        *PIP,
        "wheel",
        "-v",
        "--no-deps",
        "--no-cache-dir",
        "--no-binary",
        package,
        "-w",
        str(draft),
        requirement,
    ]
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(cores), **os.environ, "CMAKE_ARGS": flags}
    started = time.monotonic()
    with log.open("w") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as build:
        while build.poll() is None:
            try:
                build.wait(60)
            except subprocess.TimeoutExpired:
                print(f"  still compiling, {(time.monotonic() - started) / 60:.0f} min")
    if build.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
        sys.exit(f"{tail}\nCompiling {requirement} failed. The whole log is in {log}")
    draft.replace(folder)


def run(*command: str) -> None:
    if subprocess.call(command):
        sys.exit(f"This step failed: {shlex.join(command)}")


def is_current(name: str, value: str) -> bool:
    stamp = VENV / f"llamayard-{name}.stamp"
    return stamp.is_file() and stamp.read_text() == value


def record(name: str, value: str) -> None:
    (VENV / f"llamayard-{name}.stamp").write_text(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--build-type", choices=list(BUILD_TYPES), help="by default, the last one used")
    arguments = parser.parse_args()
    if not (VENV / "bin/pip").exists():
        run(sys.executable, "-m", "venv", str(VENV))
    last_type = next((name for name in BUILD_TYPES if is_current("build-type", name)), "cpu")
    build_type = arguments.build_type or last_type

    pyproject = (ROOT / "pyproject.toml").read_text()
    project = tomllib.loads(pyproject)["project"]
    wanted = project["dependencies"] + [
        r for extra in arguments.extras for r in project["optional-dependencies"][extra]
    ]
    for requirement in wanted:
        if (package := requirement.partition("==")[0]) in COMPILED:
            wheel = str(native_wheel(requirement, build_type))
            if not is_current(package, wheel):
                run(*PIP, "install", "-q", "--no-deps", "--force-reinstall", wheel)
                record(package, wheel)
    record("build-type", build_type)

    if not all(is_current(part, digest(pyproject)) for part in ("base", *arguments.extras)):
        print("Installing the Python packages.")
        run(*PIP, "install", "-q", "-e", f"{ROOT}[{','.join(arguments.extras)}]".removesuffix("[]"))
        for part in ("base", *arguments.extras):
            record(part, digest(pyproject))
    # pip compiles nothing for an editable install, and a shell may forbid it at run time.
    run(PIP[0], "-m", "compileall", "-q", str(ROOT / "gateway"), str(ROOT / "backends"))


if __name__ == "__main__":
    main()
