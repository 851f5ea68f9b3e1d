"""Writes to dist/ the wheels that install llamayard without a compiler: its own, and portable native ones."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Final

from scripts import build_types, project, wheels
from scripts.project import ROOT, Venv

DIST: Final = ROOT / "dist"
# These belong to the machine's GPU driver and toolkit.
GPU_LIBRARIES: Final = (
    "libcuda*",
    "libcublas*",
    "libnccl*",
    "libvulkan*",
    "libamdhip*",
    "libhip*",
    "libroc*",
)


def add_native_wheel(tools: Venv, requirement: str, build_type: str) -> None:
    try:
        wheel = wheels.wheel(tools, requirement, build_type, portable=True)
    except wheels.CompileError as error:
        sys.exit(str(error))
    add_repaired(tools, wheel)


def add_repaired(tools: Venv, wheel: Path) -> None:
    # auditwheel adds the OpenMP library, which comes with a compiler, and tags the oldest glibc that will do.
    excluded = [f"--exclude={pattern}" for pattern in GPU_LIBRARIES]
    path = f"{tools.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    project.run(tools.python, "-m", "auditwheel", "repair", *excluded, "-w", DIST, wheel, env={"PATH": path})


def add_own_wheel(tools: Venv, extras: list[str]) -> Path:
    project.run(*tools.pip, "wheel", "-q", "--no-deps", "--no-cache-dir", "-w", tools.folder, ROOT)
    built = next(tools.folder.glob("llamayard-*.whl"))
    if built.name.endswith("-any.whl"):
        print("This wheel has no attention kernel. `python3 -m backends.llama.attention.build` says why.")
        shutil.copy(built, DIST)
    else:
        add_repaired(tools, built)
    shutil.copy(project.LOCK, DIST)
    wheel = next(DIST.glob("llamayard-*.whl"))
    # This fails, naming the package, if one more dependency is published only as source.
    target = f"{wheel}[{','.join(extras)}]".removesuffix("[]")
    tools.install("--dry-run", "--ignore-installed", "--only-binary", ":all:", "--find-links", DIST, target)
    return wheel


def remove_old_wheels() -> None:
    """pip would take an earlier run's wheel, which may be of another version or build type."""
    for package in ("llamayard", *wheels.COMPILED):
        for old in DIST.glob(f"{package.replace('-', '_')}-*.whl"):
            old.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--build-type", choices=build_types.BUILD_TYPES, default="cpu")
    parser.add_argument("--native-only", action="store_true", help="leave out llamayard's own wheel")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("Portable wheels are built only on Linux. Use `make install` on this system.")
    wanted = project.requirements(arguments.extras)
    with tempfile.TemporaryDirectory() as folder:
        tools = Venv(Path(folder))
        tools.install("auditwheel", "patchelf")
        remove_old_wheels()
        for requirement in wanted:
            if wheels.package_of(requirement) in wheels.COMPILED:
                add_native_wheel(tools, requirement, arguments.build_type)
        if not arguments.native_only:
            wheel = add_own_wheel(tools, arguments.extras).relative_to(ROOT)
            print(f"Install with: pip install --only-binary :all: --find-links dist {wheel}")


if __name__ == "__main__":
    project.run_script(main)
