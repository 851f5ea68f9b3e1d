"""`llamayard check`."""

import dataclasses
from pathlib import Path

import click

from gateway.catalog.check import CheckedModel, Report, check_paths
from gateway.cli.colours import coloured
from gateway.cli.options import flag_given, json_option, with_settings
from gateway.cli.output import print_json
from gateway.logs import printable
from gateway.settings import Settings

# A gallery index has thousands of models, and a line for each key would bury its faults.
_MAX_MODELS_WITH_KEYS = 20


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option(
    "--keys/--no-keys",
    default=None,
    help="List each key's status; by default, unless a file has over 20 models.",
)
@json_option
@with_settings("MODELS_PATH", "CONFIG_FILE", "PYTHON_BACKENDS", "EXTERNAL_GRPC_BACKENDS")
def check(settings: Settings, paths: tuple[Path, ...], keys: bool | None, as_json: bool) -> None:
    """Validate configs, model folders, templates and gallery files, without loading weights.

    With no PATH, check the models folder and CONFIG_FILE. The exit status is 1 if anything is wrong.
    """
    paths = paths or tuple(filter(None, (settings.models_path, settings.config_file)))
    reports = check_paths(paths, settings, settings.models_path if flag_given("MODELS_PATH") else None)
    if as_json:
        print_json([_as_json(report) for report in reports])
    else:
        for report in reports:
            _print_report(report, len(report.models) <= _MAX_MODELS_WITH_KEYS if keys is None else keys)
    if not all(report.ok for report in reports):
        raise SystemExit(1)


def _as_json(report: Report) -> dict[str, object]:
    return {
        "path": str(report.path),
        "ok": report.ok,
        "errors": report.errors,
        "warnings": report.warnings,
        "models": [dataclasses.asdict(model) for model in report.models],
    }


def _print_report(report: Report, with_keys: bool) -> None:
    valid = sum(model.ok for model in report.models)
    count = f" ({valid} of {len(report.models)} models are valid)" if len(report.models) > 1 else ""
    click.echo(f"{printable(str(report.path))}: {coloured('ok' if report.ok else 'wrong')}{count}")
    if with_keys:
        for model in report.models:
            _print_keys(model)
    # The table of keys has already said why each ignored key is ignored.
    warnings = [message for message in report.warnings if not (with_keys and message in report.key_warnings)]
    for kind, messages in (("error", report.errors), ("warning", warnings)):
        for message in messages:
            click.echo(f"  {coloured(kind)}: {printable(message)}")


def _print_keys(model: CheckedModel) -> None:
    click.echo(f"  model {printable(model.name)}")
    width = max((len(key.key) for key in model.keys), default=0)
    for key in model.keys:
        reason = f": {printable(key.reason)}" if key.reason else ""
        click.echo(f"    {key.line or '':>4}  {key.key:{width}}  {coloured(key.status)}{reason}")
