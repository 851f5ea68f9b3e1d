"""Stands in for systemctl, loginctl, launchctl and sudo. It runs the one unit that it finds under HOME.

Its state is files in HOME: `calls`, `pid`, `linger`, and `fail`, with which the server does not start.
"""

import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

HOME = Path.home()
PID = HOME / "pid"


def start(command, folder, variables):
    if not (HOME / "fail").exists():
        with (HOME / "log").open("wb") as log:
            environment = {"HOME": str(HOME), **variables}
            server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        PID.write_text(str(server.pid))


def stop():
    if PID.exists():
        os.kill(int(PID.read_text()), signal.SIGTERM)
        PID.unlink()


def systemctl(verb, *_):
    if verb in ("restart", "disable", "stop"):
        stop()
    if verb == "restart":
        [unit] = (*HOME.glob(".config/systemd/user/*.service"), *HOME.glob("system/*.service"))
        lines = re.findall(r"(?m)^(\w+)=(.*)$", unit.read_text())
        variables = dict(shlex.split(text)[0].split("=", 1) for key, text in lines if key == "Environment")
        start(shlex.split(dict(lines)["ExecStart"]), dict(lines)["WorkingDirectory"], variables)
    if verb == "show":
        running = f"MainPID={PID.read_text()}\nActiveState=active\nSubState=running" if PID.exists() else ""
        print(
            running or "MainPID=0\nActiveState=activating\nSubState=auto-restart",
            "UnitFileState=enabled",
            sep="\n",
        )


def loginctl(verb, *_):
    if verb == "enable-linger":
        (HOME / "linger").touch()
    print(f"Linger={'yes' if (HOME / 'linger').exists() else 'no'}")


def launchctl(verb, *arguments):
    if verb == "bootstrap":
        job = plistlib.loads(Path(arguments[1]).read_bytes())
        start(job["ProgramArguments"], job["WorkingDirectory"], job["EnvironmentVariables"])
    if verb == "bootout":
        stop()
    if verb == "print":
        if not PID.exists():
            sys.exit(113)
        print(
            f"job = {{\n\tstate = running\n\tpid = {PID.read_text()}\n\tx = {{\n\t\tstate = active\n\t}}\n}}"
        )


if __name__ == "__main__":
    program, *words = sys.argv[1:]
    with (HOME / "calls").open("a") as calls:
        print(program, *words, file=calls)
    if program == "sudo":
        os.execvp(words[0], words)
    globals()[program](*(word for word in words if not word.startswith("--")))
