"""`llamayard check`."""

import dataclasses
from pathlib import Path

import click

from gateway.catalog.check import Report, check_paths
from gateway.cli.check_report import print_reports
from gateway.cli.completion import model_names
from gateway.cli.options import flag_given, json_option, with_settings
from gateway.cli.output import print_json
from gateway.settings import Settings, values

# A gallery index has thousands of models, and a line for each key would bury its faults.
_MAX_MODELS_WITH_KEYS = 20
# ggml schedules at most 16 backends, and the CPU is one.
_MAX_GPUS = 15


def _gpu_size(text: str) -> int:
    if not 1 << 20 <= (size := values.size(text)) <= 1 << 50:
        raise ValueError("expected a size from 1MiB to 1024TiB, such as 12GiB")
    return size


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option(
    "--keys/--no-keys",
    default=None,
    help="List each key's status; by default, unless there are over 20 models.",
)
@click.option("--group/--no-group", default=True, help="Print a repeated message once, with a count.")
@click.option(
    "--fit",
    "fit_model",
    metavar="MODEL",
    shell_complete=model_names,
    help="Print how MODEL would be fitted to the GPUs.",
)
@click.option(
    "--gpu",
    "gpu_sizes",
    multiple=True,
    type=_gpu_size,
    metavar="SIZE",
    help="With --fit, plan for a card of this size, such as 12GiB. Repeat it for several cards.",
)
@json_option
@with_settings(
    "MODELS_PATH",
    "CONFIG_FILE",
    "PYTHON_BACKENDS",
    "EXTERNAL_GRPC_BACKENDS",
    "EXTERNAL_HTTP_BACKENDS",
    "CONTEXT_SIZE",
)
def check(
    settings: Settings,
    paths: tuple[Path, ...],
    keys: bool | None,
    group: bool,
    fit_model: str | None,
    gpu_sizes: tuple[int, ...],
    as_json: bool,
) -> None:
    """Validate configs, model folders, templates and gallery files, without loading weights.

    With no PATH, check the models folder and CONFIG_FILE. The exit status is 1 if anything is wrong.
    """
    if fit_model is not None:
        if paths or len(gpu_sizes) > _MAX_GPUS:
            raise click.UsageError(f"--fit takes no PATH, and at most {_MAX_GPUS} cards.")
        from gateway.cli.fit import print_fit

        print_fit(settings, fit_model, gpu_sizes, as_json)
        return
    if gpu_sizes:
        raise click.UsageError("--gpu needs --fit MODEL.")
    paths = paths or tuple(filter(None, (settings.models_path, settings.config_file)))
    reports = check_paths(paths, settings, settings.models_path if flag_given("MODELS_PATH") else None)
    if as_json:
        print_json([_as_json(report) for report in reports])
    else:
        are_few = sum(len(report.models) for report in reports) <= _MAX_MODELS_WITH_KEYS
        print_reports(reports, are_few if keys is None else keys, group)
    if any(report.errors for report in reports):
        raise SystemExit(1)


def _as_json(report: Report) -> dict[str, object]:
    return {
        "path": str(report.path),
        "ok": report.ok,
        "status": report.status,
        "errors": report.errors,
        "warnings": report.warnings,
        "models": [dataclasses.asdict(model) | {"ok": model.ok} for model in report.models],
    }
