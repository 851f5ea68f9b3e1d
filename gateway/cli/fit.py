"""`llamayard check --fit`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

from backends.llama.device import Device
from gateway.catalog import Catalog
from gateway.cli.output import print_json, print_table
from gateway.doctor.trial import run_trial
from gateway.errors import YardError
from gateway.fleet import admission
from gateway.fleet.launch import preflight
from gateway.fleet.launch.local import LocalLauncher
from gateway.fleet.memory import gpu
from gateway.fleet.model_queue import ModelQueue
from gateway.logs import printable
from gateway.settings import Settings
from gateway.units import format_bytes

_COMMAND = (sys.executable, "-P", "-m", "backends.faults", "backends.llama.checks.plan")


def print_fit(settings: Settings, name: str, gpu_sizes: Sequence[int], as_json: bool) -> None:
    plan = _plan(settings, name, gpu_sizes)
    if as_json:
        print_json(plan)
        return
    click.echo(
        f"{printable(plan['model'])}: a context of {plan['context_size']} tokens, "
        f"in a KV pool of {plan['kv_pool']}"
    )
    rows = [
        (
            device["name"],
            f"{device['layers']}/{plan['total_layers']}",
            format_bytes(device["bytes"]),
            format_bytes(device["free_bytes"]),
        )
        for device in plan["devices"]
    ]
    print_table(("DEVICE", "LAYERS", "NEEDS", "FREE"), rows)
    click.echo(printable(f"Reason: {plan['reason']}"))


def _plan(settings: Settings, name: str, gpu_sizes: Sequence[int]) -> dict[str, Any]:
    """The steps of a load on an idle server, up to the worker's fit."""
    model, launcher = Catalog(settings, quiet=True).find(name), LocalLauncher()
    if model.backend != "llama" or not model.weights:
        cause = f"Model {model.name!r} runs on the {model.backend} backend, which has no dry run"
        raise YardError("invalid_request", cause, "Name a model of the llama backend")
    if problem := preflight.problem(model, local=True):
        raise problem
    named = [Device(f"GPU{index}", "", True, size, size) for index, size in enumerate(gpu_sizes)]
    spec = admission.plan(ModelQueue(model), [], launcher, 0, named or gpu.probe() or []).fitted.spec
    command = (*_COMMAND, *(f"{card.name}={card.total_bytes}" for card in named))
    trial = run_trial(command, settings.load_timeout_s, spec.SerializeToString())
    if trial.failure:
        raise YardError("model_load_failed", f"The dry run {trial.failure.cause}", trial.failure.remedy)
    plan = json.loads(trial.lines[-1])
    if "refusal" in plan:
        raise YardError("model_load_failed", *plan["refusal"])
    plan["devices"][-1]["free_bytes"] = launcher.memory().free_bytes
    return {"model": model.name, **plan}
