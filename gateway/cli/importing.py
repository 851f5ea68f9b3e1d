"""`llamayard import`."""

import os
from pathlib import Path
from typing import Any

import click

from gateway.cli.gallery import run_cancellable
from gateway.cli.options import CLIENT_SETTINGS, json_option, with_settings
from gateway.cli.output import print_json, print_table, warn
from gateway.cli.progress import progress_display
from gateway.cli.server_folder import with_install_folder
from gateway.errors import YardError
from gateway.gallery.imports import listing, paths, stores
from gateway.gallery.imports.importer import install
from gateway.gallery.imports.source import Importable
from gateway.logs import printable
from gateway.settings import Settings
from gateway.units import format_bytes


@click.command("import")
@click.argument("sources", nargs=-1, metavar="[NAME|PATH]...")
@click.option("--all", "everything", is_flag=True, help="Import every GGUF model that was found.")
@click.option("--name", metavar="N", default="", help="The model's name here.")
@click.option("--force", is_flag=True, help="Replace a model of that name.")
@json_option
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def import_(
    settings: Settings, sources: tuple[str, ...], everything: bool, name: str, force: bool, as_json: bool
) -> None:
    """Use models that are on this machine already, without copying them.

    Alone, it lists the models in Ollama, LM Studio and the Hugging Face cache. NAME is one of those. PATH is
    a weights file, a folder that holds one model, or a Modelfile.
    """
    if everything and sources:
        raise click.UsageError("Give either names or --all.")
    if name and len(sources) != 1:
        raise click.UsageError("--name needs exactly one model.")
    if as_json and (sources or everything):
        raise click.UsageError("--json is only for the list.")
    settings = with_install_folder(settings)
    if sources:
        failures = sum(not _import(text, settings, name, force) for text in sources)
    elif everything:
        failures = sum(not _import(each, settings, "", force) for each in _not_yet_imported(settings))
    else:
        return _list(settings, as_json)
    raise SystemExit(bool(failures))


def _find() -> stores.Found:
    found = stores.find()
    for warning in found.warnings:
        warn(warning)
    return found


def _list(settings: Settings, as_json: bool) -> None:
    found = _find()
    described = listing.describe(found, settings)
    if as_json:
        print_json(described)
    elif described:
        print_table(("NAME", "STORE", "SIZE", "NAME HERE", "NOTES"), map(_row, described))
        click.echo("Import some with `llamayard import NAME...`, or all with --all.", err=True)
    else:
        _say_none(found)


def _say_none(found: stores.Found) -> None:
    click.echo(printable(f"No models were found in {', '.join(map(str, found.folders))}."))
    click.echo("Set OLLAMA_MODELS, LMSTUDIO_MODELS or HF_HUB_CACHE to look elsewhere, or give a path.")


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    note = "safetensors, which an import converts" if model["needs_conversion"] else ""
    note = model["problem"] or ("imported" if model["imported"] else note)
    size = format_bytes(model["size_bytes"]) if model["size_bytes"] else None
    return model["name"], model["store"], size, model["model"], note


def _not_yet_imported(settings: Settings) -> list[Importable]:
    found, wanted = _find(), []
    if not found.models:
        _say_none(found)
    described = listing.describe(found, settings)
    taken = {model["model"]: model["id"] for model in described if model["imported"]}
    for source, model in zip(found.models, described, strict=True):
        if model["problem"]:
            click.echo(printable(f"Skipped {source.name}: {model['problem']}"))
        elif model["imported"]:
            click.echo(printable(f"{source.name} is imported already, as {model['model']}."))
        elif source.checkpoint:
            click.echo(printable(f"Skipped {source.name}: converting it writes a new file, so name it."))
        elif (owner := taken.setdefault(source.model_name, source.id)) != source.id:
            click.echo(printable(f"Skipped {source.id}: {owner} has the same name here; use --name."))
        else:
            wanted.append(source)
    return wanted


def _import(given: str | Importable, settings: Settings, name: str, force: bool) -> bool:
    """One model's failure does not stop the others."""
    try:
        source = _source(given, settings) if isinstance(given, str) else given
        with progress_display() as report:
            installed = run_cancellable(install(source, settings, report, name, force))
    except YardError as error:
        click.echo(printable(f"Error: {error}"), err=True)
        return False
    click.echo(printable(f"Imported {source.name} as {installed} in {settings.models_path}."))
    return True


def _source(text: str, settings: Settings) -> Importable:
    """A found name wins over a path that is spelt the same; `./` makes it a path."""
    path = os.path.expanduser(text)
    if not path.startswith((".", "/")):
        try:
            return _find().named(text)
        except YardError:
            if not os.path.lexists(path):
                raise
    if not os.path.exists(path):
        raise YardError("not_found", f"There is no file {path}", "Check the path")
    return paths.at_path(Path(path), settings)
