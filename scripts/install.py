"""Sets up .venv: compiles the native libraries for this machine, and installs llamayard beside them."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from backends.llama.attention import build as attention
from scripts import build_types, project, wheels
from scripts.project import ROOT, Venv


def remembered_choice(venv: Venv) -> str:
    # Older installs wrote `build-type`, and put `cpu` there even when nobody had chosen it.
    older = venv.stamp("build-type")
    return venv.stamp("build-choice") or (older if older in build_types.GPUS else None) or "auto"


def native_wheels(venv: Venv, requirements: list[str], choice: str) -> list[Path]:
    build_type, reason = build_types.detect() if choice == "auto" else (choice, "")
    print(f"Build type {build_type}: {reason or 'as chosen; BUILD_TYPE=auto looks for a GPU again'}.")
    # Nobody asked for a detected GPU build, so its failure must not leave the user without a server.
    build = _gpu_or_cpu_wheel if choice == "auto" and build_type != "cpu" else wheels.wheel
    try:
        return [build(venv, requirement, build_type) for requirement in requirements]
    except wheels.CompileError as error:
        sys.exit(str(error))


def _gpu_or_cpu_wheel(venv: Venv, requirement: str, build_type: str) -> Path:
    """A GPU build that has failed is not tried again until the cards, the toolkit or the options change."""
    package = wheels.package_of(requirement)
    folder = wheels.cache_folder(requirement, build_type, portable=False)
    if folder.is_dir() or venv.stamp(f"{package}-failed") != folder.name:
        try:
            return wheels.wheel(venv, requirement, build_type)
        except wheels.CompileError as error:
            print(error)
    print(
        f"The {build_type} build of {package} failed, so it uses the CPU. "
        f"`make install BUILD_TYPE={build_type}` tries the GPU again."
    )
    wheel = wheels.wheel(venv, requirement, "cpu")
    # Had the CPU build failed too, as it does with no network, the GPU would not be to blame.
    venv.record(f"{package}-failed", folder.name)
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--build-type", choices=["auto", *build_types.BUILD_TYPES], help="it is remembered")
    arguments = parser.parse_args()
    wanted = project.requirements(arguments.extras)
    compiled = [line for line in wanted if wheels.package_of(line) in wheels.COMPILED]
    venv = Venv(ROOT / ".venv")

    parts = ("base", *arguments.extras)
    version = project.digest(project.PYPROJECT.read_text(), project.LOCK.read_text())
    is_stale = any(venv.stamp(part) != version for part in parts)
    with ThreadPoolExecutor() as pool:
        kernel = pool.submit(attention.try_build)
        if is_stale:
            print("Installing the Python packages.")
            packages = pool.submit(venv.install, *(line for line in wanted if line not in compiled))
        built = native_wheels(venv, compiled, arguments.build_type or remembered_choice(venv))
        if is_stale:
            packages.result()
        kernel.result()
    if arguments.build_type:
        venv.record("build-choice", arguments.build_type)

    for requirement, wheel in zip(compiled, built, strict=True):
        if venv.stamp(package := wheels.package_of(requirement)) != str(wheel):
            project.run(*venv.pip, "install", "-q", "--no-deps", "--force-reinstall", wheel)
            venv.record(package, str(wheel))
    if is_stale:
        venv.install("-e", f"{ROOT}[{','.join(arguments.extras)}]".removesuffix("[]"))
        for part in parts:
            venv.record(part, version)
    # pip compiles nothing for an editable install, and a shell may forbid it at run time.
    project.run(venv.python, "-m", "compileall", "-q", ROOT / "gateway", ROOT / "backends")


if __name__ == "__main__":
    project.run_script(main)
