"""What systemd and launchd have in common: one file, and commands that may need sudo."""

import os
import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from gateway.cli.service.definition import Definition
from gateway.errors import YardError, save_failed
from gateway.files import write_atomically

# Every unit holds this in a comment, and only such a unit is replaced or removed.
SIGNATURE: Final = "Written by `llamayard service install`"
VERSION: Final = 1
# Long enough to type sudo's password, and for running requests to end.
COMMAND_TIMEOUT_S: Final = 180


@dataclass(frozen=True)
class State:
    description: str
    # 0 if it is not running.
    pid: int
    has_failed: bool
    # When it starts by itself.
    starts: str


class Manager(ABC):
    path: Path
    log_command: str

    def __init__(self, system: bool) -> None:
        self.system = system

    @abstractmethod
    def render(self, definition: Definition) -> str: ...

    @abstractmethod
    def install(self, text: str) -> list[str]:
        """Write the unit, and start or restart the service. Returns warnings."""

    @abstractmethod
    def uninstall(self) -> None: ...

    @abstractmethod
    def state(self) -> State: ...

    def check_is_ours(self) -> None:
        try:
            is_ours = not os.path.lexists(self.path) or SIGNATURE.encode() in self.path.read_bytes()
        except OSError:
            is_ours = False
        if not is_ours:
            cause = f"{self.path} was not written by `llamayard service install`"
            raise YardError("conflict", cause, "Stop that service and move the file away first")

    def _write(self, text: str) -> None:
        if self._needs_sudo:
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(text.encode())
                self._change("install", "-m", "644", file.name, f"{self.path}.new")
            self._change("mv", "-f", f"{self.path}.new", str(self.path))
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, text.encode())
        except OSError as error:
            raise save_failed(error, "unit", self.path.parent, "Check the folder's permissions") from None

    def _remove(self) -> None:
        self._change("rm", "-f", str(self.path))

    @property
    def _needs_sudo(self) -> bool:
        return self.system and os.geteuid() != 0

    def _change(self, *command: str) -> None:
        checked(*(("sudo", *command) if self._needs_sudo else command))


def run(*command: str) -> subprocess.CompletedProcess[str]:
    """A command that is missing or takes too long fails like any other."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"it did not end within {COMMAND_TIMEOUT_S} s")


def checked(*command: str) -> str:
    if (result := run(*command)).returncode:
        reason = " ".join(result.stderr.split()) or f"exit code {result.returncode}"
        cause = f"`{shlex.join(command)}` failed: {reason}"
        remedy = (
            "Run this from a login session, or add --system. Where there is no service manager, "
            "`llamayard service install --print` shows the command to start"
            if "--user" in command or result.returncode == 127
            else "Correct that, and run this again"
        )
        raise YardError("internal_error", cause, remedy)
    return result.stdout
