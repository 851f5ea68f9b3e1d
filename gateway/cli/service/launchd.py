"""The service as a launchd job, on macOS."""

import os
import plistlib
import re
import shlex
import time
from pathlib import Path
from typing import Any, Final

from gateway.cli.service.definition import Definition
from gateway.cli.service.manager import COMMAND_TIMEOUT_S, SIGNATURE, VERSION, Manager, State, run
from gateway.errors import YardError

LABEL: Final = "llamayard"
SYSTEM_FOLDER: Final = Path("/Library/LaunchDaemons")


class Launchd(Manager):
    def __init__(self, system: bool) -> None:
        super().__init__(system)
        self.path = (SYSTEM_FOLDER if system else Path.home() / "Library/LaunchAgents") / f"{LABEL}.plist"
        self._log = Path.home() / "Library/Logs/llamayard.log"
        self.log_command = shlex.join(["tail", str(self._log)])
        self._domain = "system" if system else f"gui/{os.geteuid()}"
        self._target = f"{self._domain}/{LABEL}"

    def render(self, definition: Definition) -> str:
        job: dict[str, Any] = {
            "Label": LABEL,
            "ProgramArguments": list(definition.command),
            "WorkingDirectory": str(definition.folder),
            "EnvironmentVariables": dict(definition.environment),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": definition.stop_timeout_s,
            # launchd limits the CPU and disk use of other kinds of job.
            "ProcessType": "Interactive",
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        if self.system:
            job["UserName"] = definition.user
        return (
            plistlib.dumps(job)
            .decode()
            .replace("<plist", f"<!-- {SIGNATURE}, format {VERSION}. -->\n<plist", 1)
        )

    def install(self, text: str) -> list[str]:
        self._unload()
        self._write(text)
        self._change("launchctl", "enable", self._target)
        self._change("launchctl", "bootstrap", self._domain, str(self.path))
        return []

    def uninstall(self) -> None:
        self._unload()
        self._remove()

    def state(self) -> State:
        if (shown := self._show()) is None:
            return State("not loaded", 0, True, "not known")
        # Nested sections, which are indented further, have keys of the same names.
        facts = dict(re.findall(r"(?m)^\t(\w[\w ]*) = (.*)$", shown))
        pid = int(facts.get("pid", 0))
        has_failed = not pid and bool(re.match(r"[1-9]", facts.get("last exit code", "")))
        starts = "with the machine" if self.system else "when you log in"
        return State(facts.get("state", "unknown"), pid, has_failed, starts)

    def _show(self) -> str | None:
        result = run("launchctl", "print", self._target)
        return None if result.returncode else result.stdout

    def _unload(self) -> None:
        if self._show() is None:
            return
        self._change("launchctl", "bootout", self._target)
        # The job stays until its process has ended, and cannot be loaded again before that.
        deadline = time.monotonic() + COMMAND_TIMEOUT_S
        while self._show() is not None:
            if time.monotonic() > deadline:
                cause = f"The service has not stopped after {COMMAND_TIMEOUT_S} s"
                raise YardError("conflict", cause, "Run this again once its requests have ended")
            time.sleep(0.25)
