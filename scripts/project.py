"""What the project depends on, and the virtual environments that the scripts run pip in."""

import hashlib
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

ROOT: Final = Path(__file__).resolve().parent.parent
PYPROJECT: Final = ROOT / "pyproject.toml"
LOCK: Final = ROOT / "requirements.lock"


def requirements(extras: Iterable[str]) -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    optional = project["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in optional]:
        sys.exit(f"EXTRAS names {unknown[0]!r}, but the extras are: {', '.join(optional)}.")
    return [*project["dependencies"], *(line for extra in extras for line in optional[extra])]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    if subprocess.call(command, env=os.environ | (env or {})):
        sys.exit(f"This step failed: {shlex.join(map(str, command))}")


def run_script(main: Callable[[], None]) -> None:
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted. Run the command again to finish.", file=sys.stderr)
        sys.exit(130)


class Venv:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin/python"
        self.pip = (str(self.python), "-m", "pip", "--disable-pip-version-check")
        if not (folder / "bin/pip").exists():
            run(sys.executable, "-m", "venv", folder)

    def install(self, *arguments: str | Path) -> None:
        """Install at the versions of the lock file."""
        run(*self.pip, "install", "-q", "-c", LOCK, *arguments)

    def stamp(self, name: str) -> str | None:
        """What `record` last stored under this name."""
        path = self.folder / f"llamayard-{name}.stamp"
        return path.read_text() if path.is_file() else None

    def record(self, name: str, value: str) -> None:
        draft = self.folder / f"llamayard-{name}.{os.getpid()}"
        draft.write_text(value)
        draft.replace(draft.with_suffix(".stamp"))
