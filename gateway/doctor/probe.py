"""Asks a child process what llama.cpp was built for. The gateway itself never loads it."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Final

from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from gateway.fleet.diagnosis import UNKNOWN, Evidence, diagnose, what_happened
from gateway.fleet.environment import worker_environment
from gateway.fleet.launcher import Exit

COMMAND: Final = (sys.executable, "-P", "-m", "backends.llama.probe")


@dataclass(frozen=True)
class Probe:
    version: str
    # As llama.cpp prints it: `CUDA : ARCHS = 750,860 | CPU : AVX2 = 1 | FMA = 1 |`.
    system_info: str
    devices: tuple[Device, ...]
    log: str = ""

    @property
    def features(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+) = ([^\s|]+)", self.system_info))

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.is_gpu]


class ProbeFailed(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def run_probe(timeout_s: float, spec: pb.ModelSpec | None = None) -> Probe:
    """Raises ProbeFailed if the child dies or hangs, or if llama.cpp refuses the weights in `spec`."""
    try:
        child = subprocess.run(
            COMMAND,
            input=spec.SerializeToString() if spec else b"",
            capture_output=True,
            env=worker_environment(os.environ),
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        remedy = "Check the disk and the GPU driver; if they are only slow, raise LOAD_TIMEOUT"
        raise ProbeFailed(f"a trial process gave no answer in {timeout_s:g} s", remedy) from None
    log = child.stderr.decode(errors="replace")
    if child.returncode:
        raise _death(child.returncode, log)
    answer = json.loads(child.stdout.splitlines()[-1])
    if answer["refusal"]:
        raise ProbeFailed(*answer["refusal"])
    devices = tuple(Device(**device) for device in answer["devices"])
    return Probe(answer["version"], answer["system_info"], devices, log)


def _death(status: int, log: str) -> ProbeFailed:
    ending = Exit(signal=signal.Signals(-status).name) if status < 0 else Exit(code=status)
    evidence = Evidence(ending, text=log)
    fact = f"a trial process {what_happened(evidence)}"
    if (diagnosis := diagnose(evidence)) is not UNKNOWN:
        return ProbeFailed(f"{fact}: {diagnosis.cause}", diagnosis.remedy)
    last_words = log.strip().rpartition("\n")[2][:300] or "it logged nothing"
    return ProbeFailed(f"{fact} ({last_words})", "Build again on this machine with `make install`")
