"""The service as a systemd unit."""

import os
import re
from pathlib import Path
from typing import Final

from gateway.cli.service.definition import Definition
from gateway.cli.service.manager import SIGNATURE, VERSION, Manager, State, checked, run
from gateway.errors import YardError

UNIT: Final = "llamayard.service"
SYSTEM_FOLDER: Final = Path("/etc/systemd/system")


class Systemd(Manager):
    def __init__(self, system: bool) -> None:
        super().__init__(system)
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = (SYSTEM_FOLDER if system else config / "systemd/user") / UNIT
        self.log_command = f"journalctl {'--unit' if system else '--user-unit'} llamayard"
        self._systemctl = ("systemctl",) if system else ("systemctl", "--user")

    def render(self, definition: Definition) -> str:
        if re.search(r"\n|[\s\\]$", str(definition.folder)):
            cause = f"A systemd unit cannot name the folder {str(definition.folder)!r}"
            raise YardError("invalid_request", cause, "Run this in another folder")
        program, *arguments = definition.command
        # systemd expands variables in the arguments, but not in the program's path.
        command = [_quoted(program), *(_quoted(word.replace("$", "$$")) for word in arguments)]

        def if_system(*lines: str) -> tuple[str, ...]:
            return lines if self.system else ()

        lines = [
            f"# {SIGNATURE}, format {VERSION}. To keep your own changes, use `systemctl edit`.",
            "[Unit]",
            "Description=llamayard model server",
            *if_system("Wants=network-online.target", "After=network-online.target"),
            "",
            "[Service]",
            "Type=exec",
            *if_system(f"User={definition.user}"),
            f"WorkingDirectory={str(definition.folder).replace('%', '%%')}",
            *(f"Environment={_quoted(f'{name}={text}')}" for name, text in definition.environment.items()),
            f"ExecStart={' '.join(command)}",
            "# SIGHUP rereads the keys.",
            "ExecReload=/bin/sh -c 'kill -HUP ${MAINPID}'",
            "Restart=on-failure",
            "RestartSec=5",
            "# Only the gateway gets SIGTERM, so that the workers can finish their requests.",
            "KillMode=mixed",
            f"TimeoutStopSec={definition.stop_timeout_s}",
            "# A worker that is killed for lack of memory must not stop the server.",
            "OOMPolicy=continue",
            *if_system("# For models with mmlock.", "LimitMEMLOCK=infinity"),
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.system else 'default'}.target",
        ]
        return "\n".join(lines) + "\n"

    def install(self, text: str) -> list[str]:
        self._write(text)
        self._change(*self._systemctl, "daemon-reload")
        self._change(*self._systemctl, "enable", UNIT)
        self._change(*self._systemctl, "restart", UNIT)
        if self.system or _lingers():
            return []
        run("loginctl", "--no-ask-password", "enable-linger", str(os.geteuid()))
        remedy = "To start it with the machine, run `sudo loginctl enable-linger $USER`"
        return [] if _lingers() else [f"the service runs only while you are logged in. {remedy}"]

    def uninstall(self) -> None:
        self._change(*self._systemctl, "disable", "--now", UNIT)
        self._remove()
        self._change(*self._systemctl, "daemon-reload")

    def state(self) -> State:
        shown = checked(
            *self._systemctl, "show", UNIT, "--property=ActiveState,SubState,MainPID,UnitFileState"
        )
        facts = dict(re.findall(r"(?m)^(\w+)=(.*)$", shown))
        active, detail = facts.get("ActiveState", "unknown"), facts.get("SubState", "unknown")
        if facts.get("UnitFileState") != "enabled":
            starts = "only by hand"
        else:
            starts = "with the machine" if self.system or _lingers() else "when you log in"
        has_failed = active == "failed" or detail.startswith("auto-restart")
        return State(f"{active} ({detail})", int(facts.get("MainPID", 0)), has_failed, starts)


def _lingers() -> bool:
    """Whether this user's services run while the user is not logged in."""
    return "Linger=yes" in run("loginctl", "show-user", str(os.geteuid()), "--property=Linger").stdout


def _quoted(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w/.:,=@+%-]+", word):
        return word
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
    return f'"{word.translate(str.maketrans(escapes))}"'
