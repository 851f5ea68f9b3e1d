"""Whether llama.cpp's CPU kernels compute the right numbers. A build can start, and yet be miscompiled."""

import json
import math
import sys
import tempfile
from dataclasses import dataclass, field
from typing import Final

from gateway.doctor.finding import Finding
from gateway.doctor.trial import Failure, run_trial
from gateway.fleet.fallback.optional_paths import PATHS

COMMAND: Final = (sys.executable, "-P", "-m", "backends.faults", "backends.llama.checks.kernels")
# ggml rounds activations to 8 bits, which moves the logits by about 4%. A wrong kernel does far worse.
TOLERANCE: Final = 0.15
# Enough to split the work as a worker does.
MAX_THREADS: Final = 4
_REPORT: Final = "report it with the output of `llamayard doctor --json`"
_FLAGS: Final = "-fno-tree-dse -fno-dse"
_COMPILER_CURE: Final = (
    f"GCC 12 and older miscompile the AMX path unless they are given `{_FLAGS}`. {PATHS['repack'].remedy}. "
    f'With pipx, run `CXXFLAGS="{_FLAGS}" pipx install --force --pip-args=--no-cache-dir .`'
)


@dataclass(frozen=True)
class Step:
    weight_type: str
    # 0 for the load.
    tokens: int
    # The extra buffer types that hold the weights, such as AMX or CPU_REPACK.
    buffers: list[str] = field(default_factory=list)
    # None until the step has ended.
    deviation: float | None = None

    def __str__(self) -> str:
        weights = f"{self.weight_type} weights" + "".join(f" in {name}" for name in self.buffers)
        work = {0: "while loading", 1: "with one token"}.get(self.tokens)
        return f"{weights} {work or f'with a batch of {self.tokens} tokens'}"


def examine(threads: int, timeout_s: float) -> Finding:
    steps, failure = _compute(threads, timeout_s, "--repack")
    if failure is None:
        return Finding.ok("kernels", _passed(steps))
    if not steps or (failure.fault and failure.fault.lacking):
        return Finding.error("kernels", failure.cause, failure.remedy)
    plain_steps, second = _compute(threads, timeout_s, "--no-repack")
    if second:
        if len(plain_steps) == len(steps):
            also = "The same step fails with `repack: false`, so that path is not the cause"
        else:
            also = f"It also fails with `repack: false`. {second.cause}"
        return Finding.error("kernels", f"{failure.cause}. {also}", second.remedy)
    path = PATHS["repack"]
    if not (failure.fault or steps[-1].buffers):
        return Finding.error("kernels", f"{failure.cause}. A second trial passed", failure.remedy)
    return Finding.error(
        "kernels",
        f"{failure.cause}. All is right with {path.title} (`use_extra_bufts`) off, so that path is the cause",
        f"Set `repack: false` in each model's config to do without it. {path.cost}. {_COMPILER_CURE}. "
        f"If such a build fails too, {_REPORT}",
    )


def _compute(threads: int, timeout_s: float, switch: str) -> tuple[list[Step], Failure | None]:
    """The steps up to the first that went wrong, and what went wrong."""
    # The folder is ours, since a child that crashes removes nothing.
    with tempfile.TemporaryDirectory(prefix="llamayard-kernels-") as folder:
        trial = run_trial([*COMMAND, folder, f"--threads={min(threads, MAX_THREADS)}", switch], timeout_s)
    steps: list[Step] = []
    for line in trial.lines:
        if line.startswith(b"{"):
            steps.append(step := Step(**json.loads(line)))
            if wrong := _wrong_result(step.deviation):
                remedy = f"Try another compiler or the container image, and {_REPORT}"
                return steps, Failure(f"{step} give {wrong}", remedy)
    if failure := trial.failure:
        where = f"A trial of {steps[-1]}" if steps else "A trial process"
        return steps, Failure(f"{where} {failure.cause}", failure.remedy, failure.fault)
    return steps, None


def _wrong_result(deviation: float | None) -> str | None:
    if deviation is None or deviation <= TOLERANCE:
        return None
    if math.isfinite(deviation):
        return f"logits that are {deviation:.0%} off the float reference"
    return "logits that are not finite"


def _passed(steps: list[Step]) -> str:
    types = {step.weight_type: step.buffers for step in steps}
    fact = f"{len(types)} weight types compute rightly on the CPU, with one token and with a batch"
    for buffer in sorted({name for buffers in types.values() for name in buffers}):
        fact += f"; {buffer} holds {' '.join(name for name, buffers in types.items() if buffer in buffers)}"
    return fact
