"""`llamayard ls`, `ps` and `stop`."""

import time
from typing import Any

import click

from gateway.cli.client import Client, path_segment
from gateway.cli.completion import model_names
from gateway.cli.options import CLIENT_SETTINGS, flag_given, json_option, with_settings
from gateway.cli.output import print_json, print_table
from gateway.health import is_up
from gateway.logs import printable
from gateway.settings import Settings
from gateway.units import format_bytes

_CONFIG_NOTES = {
    "changed": "its config or weights have changed, so the next request loads it again",
    "broken": "its config has an error now, so it gets no requests; see `llamayard check`",
    "removed": "its config has been removed, so it gets no requests; `llamayard stop` frees its memory",
}


@click.command()
@click.argument("prefix", default="", metavar="[PREFIX]")
@json_option
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def ls(settings: Settings, prefix: str, as_json: bool) -> None:
    """List the server's models, or the folder's if no server runs or --models-path is given.

    With PREFIX, only the models whose names start with it are listed.
    """
    if is_served := not flag_given("MODELS_PATH") and is_up(settings.address):
        models = Client(settings).get_admin_or_own("models")
    else:
        from gateway.catalog import Catalog
        from gateway.listing import list_models

        models = list_models(Catalog(settings))
    # Ollama spells a name that has no tag with `:latest`.
    models = [each for each in models if f"{each['name']}:latest".lower().startswith(prefix.lower())]
    if as_json:
        print_json(models)
    elif models or prefix:
        print_table(("NAME", "BACKEND", "SIZE", "CAN DO", "NOTES"), map(_model_row, models))
    else:
        from gateway.gallery.imports.listing import hint

        click.echo(printable(_no_models(settings, is_served)))
        if importable := hint():
            click.echo(importable)


def _no_models(settings: Settings, is_served: bool) -> str:
    folder, change = str(settings.models_path), "choose another folder with MODELS_PATH or --models-path"
    if is_served:
        from gateway.cli.server_folder import folder_of

        folder, change = folder_of(Client(settings)), "restart the server with another MODELS_PATH"
    return f"No models yet in {folder}. Get one with `llamayard pull smollm2`, or {change}."


def _model_row(model: dict[str, Any]) -> tuple[object, ...]:
    warnings = len(model["warnings"])
    notes = model["error"] or (
        f"{warnings} warning{'s' * (warnings > 1)}: see `llamayard check`" if warnings else ""
    )
    if served_by := model.get("served_by"):
        kind = "preset" if model["preset"] else "alias"
        notes = "; ".join(filter(None, (f"{kind} of {served_by}", notes)))
    size = format_bytes(model["size_bytes"]) if model["size_bytes"] else None
    return model["name"], model["backend"], size, ",".join(model["abilities"]), notes


@click.command()
@json_option
@with_settings(*CLIENT_SETTINGS)
def ps(settings: Settings, as_json: bool) -> None:
    """List the server's workers, with what is really on each device."""
    workers = Client(settings).call("GET", "/admin/workers")
    if as_json:
        print_json(workers)
        return
    header = (
        "MODEL",
        "STATE",
        "PID",
        "NODE",
        "PLACEMENT",
        "MEMORY",
        "CONTEXT",
        "THREADS",
        "ACTIVE",
        "QUEUED",
        "UNLOADS",
    )
    print_table(header, map(_worker_row, workers))
    notes = (f"{worker['model']}: {note}" for worker in workers for note in _notes(worker))
    for note in dict.fromkeys(notes):
        click.echo(printable(note))


def _notes(worker: dict[str, Any]) -> list[str]:
    placement, attention = worker["placement"], worker.get("cpu_attention") or {}
    disabled = placement.get("disabled_paths", ())
    notes = [
        _CONFIG_NOTES.get(worker.get("config_state", "")),
        placement["reason"],
        *(f"{each['cause']}. {each['cost']}. {each['remedy']}." for each in disabled),
        attention.get("reason"),
    ]
    return [note for note in notes if note]


def _worker_row(worker: dict[str, Any]) -> tuple[object, ...]:
    state = worker["state"]
    if state == "loading":
        state = f"loading ({worker['phase']} {worker['progress'] or 0:.0%})"
    expires_at = worker["expires_at"]
    return (
        worker["model"],
        state,
        worker["pid"],
        worker["node"],
        _placement(worker["placement"] or {}),
        format_bytes(worker["memory_bytes"]) if worker["memory_bytes"] else None,
        worker["context_size"] or None,
        _threads(worker),
        worker["active"],
        worker["queued"],
        expires_at and f"in {max(expires_at - time.time(), 0):.0f}s",
    )


def _threads(worker: dict[str, Any]) -> str:
    """Those in use, of the most that it may use."""
    return f"{worker.get('threads_in_use') or '-'}/{worker['threads']}"


def _placement(placement: dict[str, Any]) -> str:
    parts = []
    for device in placement.get("devices", ()):
        layers = f"{device['layers']}/{placement['total_layers']} layers" if placement["total_layers"] else ""
        size = device["weights_bytes"] + device["kv_bytes"] + device["compute_bytes"]
        parts.append(" ".join(filter(None, (device["name"], layers, size and format_bytes(size)))))
    return " + ".join(parts)


@click.command()
@click.argument("model", shell_complete=model_names)
@with_settings(*CLIENT_SETTINGS)
def stop(settings: Settings, model: str) -> None:
    """Unload MODEL once its running requests have ended."""
    reply = Client(settings).call("POST", f"/admin/models/{path_segment(model)}/unload")
    click.echo(f"Stopped {model}." if reply["was_loaded"] else f"{model} was not loaded.")
