"""Runs a module in a child process, and explains its death. The gateway itself never loads llama.cpp."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from gateway import machine
from gateway.environment import child_environment
from gateway.fleet.crashes.diagnosis import NativeFault
from gateway.fleet.crashes.postmortem import examine_child


@dataclass(frozen=True)
class Failure:
    # The rest of a sentence whose subject is the process, such as "a trial process".
    cause: str
    remedy: str
    fault: NativeFault | None = None


@dataclass(frozen=True)
class Trial:
    lines: list[bytes]
    log: str
    failure: Failure | None


def run_trial(command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> Trial:
    oom_kills = machine.oom_kills()
    try:
        child = subprocess.run(
            command, input=stdin, capture_output=True, env=child_environment(os.environ), timeout=timeout_s
        )
    except subprocess.TimeoutExpired as late:
        remedy = "Check the machine's load, its disk and the GPU driver; if they are slow, raise LOAD_TIMEOUT"
        failure = Failure(f"gave no answer in {timeout_s:g} s", remedy)
        return Trial((late.stdout or b"").splitlines(), "", failure)
    log = child.stderr.decode(errors="replace")
    if not child.returncode:
        return Trial(child.stdout.splitlines(), log, None)
    diagnosis, fault = examine_child("doctor", child.returncode, log, oom_kills)
    return Trial(child.stdout.splitlines(), log, Failure(diagnosis.cause, diagnosis.remedy, fault))
