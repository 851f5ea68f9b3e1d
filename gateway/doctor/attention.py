"""Whether our attention kernel is built, loads, and agrees with ggml's."""

import json
import sys
from typing import Final

from gateway.doctor.finding import Finding
from gateway.doctor.trial import run_trial
from gateway.fleet.fallback.optional_paths import PATHS

COMMAND: Final = (sys.executable, "-P", "-m", "backends.faults", "backends.llama.checks.attention")


def examine(timeout_s: float) -> Finding:
    """A failure is only a warning, since ggml's kernel then serves."""
    path, trial = PATHS["attention_kernel"], run_trial(COMMAND, timeout_s)
    if failure := trial.failure:
        remedy = f"Set `attention_kernel: false` in each model's config. {path.remedy}"
        cause = f"A trial of {path.title} {failure.cause}"
        return Finding.warning("attention", cause, remedy if failure.fault else failure.remedy)
    answer = json.loads(trial.lines[-1])
    if name := answer.get("instruction_set"):
        return Finding.ok("attention", f"The attention kernel loads, and its {name} code agrees with ggml's")
    message = f"The attention kernel is off, since {answer['cause']}, so ggml's serves. {path.cost}"
    return Finding.warning("attention", message, answer["remedy"])
