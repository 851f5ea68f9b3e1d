"""Asks a child process what llama.cpp was built for."""

import json
import re
from dataclasses import dataclass
from typing import Final

from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from gateway.doctor.trial import run_trial
from gateway.fleet.memory.gpu import PROBE

COMMAND: Final = PROBE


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
    trial = run_trial(COMMAND, timeout_s, spec.SerializeToString() if spec else b"")
    if trial.failure:
        raise ProbeFailed(f"a trial process {trial.failure.cause}", trial.failure.remedy)
    answer = json.loads(trial.lines[-1])
    if answer["refusal"]:
        raise ProbeFailed(*answer["refusal"])
    devices = tuple(Device(**device) for device in answer["devices"])
    return Probe(answer["version"], answer["system_info"], devices, trial.log)
