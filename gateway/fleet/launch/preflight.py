"""Failures that can be named without starting a process."""

import importlib.util
from typing import Final

from gateway.catalog import Model
from gateway.catalog.weights import formats
from gateway.errors import YardError

_EXTRA_MODULES: Final = {
    "audio": ("av", "pywhispercpp"),
    "speech": ("av", "piper"),
    "image": ("stable_diffusion_cpp",),
    "ray": ("ray",),
}


def missing_extra(extra: str, needed_by: str) -> YardError | None:
    # An extra may have been installed since the last check.
    importlib.invalidate_caches()
    if all(importlib.util.find_spec(module) for module in _EXTRA_MODULES.get(extra, ())):
        return None
    return YardError(
        "model_load_failed",
        f"{needed_by} needs the `{extra}` extra, which is not installed",
        f'In the clone, run `make install`, or `pipx install --force ".[{extra}]"` if you use pipx',
    )


def problem(model: Model, local: bool) -> YardError | None:
    """Extras are checked only for local workers, since on a cluster the nodes need them."""
    if local and model.extra and (error := missing_extra(model.extra, f"Model {model.name!r}")):
        return error
    return next(filter(None, map(formats.problem, model.files)), None)
