"""`llamayard convert`."""

import asyncio
from contextlib import suppress
from pathlib import Path

import click

from backends.convert.support import QUANTIZATIONS
from gateway.catalog import yaml
from gateway.cli.progress import progress_display
from gateway.errors import YardError
from gateway.gallery import Progress
from gateway.gallery.install.convert import run_converter
from gateway.logs import printable
from gateway.units import format_bytes


@click.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path), required=False)
@click.option(
    "--quantize",
    type=click.Choice(QUANTIZATIONS, case_sensitive=False),
    metavar="Q",
    help=f"One of {', '.join(QUANTIZATIONS)}. Unset, a folder becomes f16 and a file keeps its own.",
)
@click.option(
    "--rms-norm-eps",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="X",
    help="For a ggmlv3 file, which does not hold it. Unset, a config beside the file gives it, or 5e-6.",
)
@click.option(
    "--context-size",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="For a ggmlv3 file: the context that it was trained with. Unset, it is 2048.",
)
@click.option("--force", is_flag=True, help="Replace OUTPUT if it exists.")
def convert(
    source: Path,
    output: Path | None,
    quantize: str | None,
    rms_norm_eps: float | None,
    context_size: int | None,
    force: bool,
) -> None:
    """Convert a 2023 ggmlv3 file or a safetensors folder to GGUF.

    The result goes beside SOURCE unless OUTPUT is given. SOURCE is never changed.
    """
    if source.suffix == ".safetensors":
        source = source.parent
    if source.is_dir() and (rms_norm_eps or context_size):
        raise click.UsageError(
            "--rms-norm-eps and --context-size are for ggmlv3 files; config.json holds both"
        )
    if output is None or output.is_dir():
        output = (output or source.absolute().parent) / _output_name(source)
    if not output.parent.is_dir():
        raise YardError("not_found", f"The folder {output.parent} does not exist", "Create it first")
    if output.exists() and not force:
        raise YardError("conflict", f"{output} exists already", "Give another OUTPUT, or add --force")

    eps = rms_norm_eps or (None if source.is_dir() else _configured_eps(source))
    options = [f"--rms-norm-eps={eps}"] if eps else []
    options += [f"--context-size={context_size}"] if context_size else []
    mmproj = output.with_name(f"{output.stem}.mmproj.gguf")
    with progress_display() as report:
        converting = run_converter(
            source,
            output,
            quantize=quantize,
            mmproj=mmproj,
            options=options,
            on_progress=lambda phase, fraction: report(Progress(phase, output.name, fraction=fraction)),
        )
        converted = asyncio.run(converting)
    for key, path in [
        ("parameters.model", output),
        *([("mmproj", mmproj)] if converted.has_projector else []),
    ]:
        click.echo(
            printable(f"Wrote {path} ({format_bytes(path.stat().st_size)}); name it in a config as {key}")
        )


def _output_name(source: Path) -> str:
    if source.is_dir():
        # whisper.cpp's format is not GGUF.
        is_whisper = _load(source / "config.json")[0].get("model_type") == "whisper"
        return source.resolve().name + (".bin" if is_whisper else ".gguf")
    # In a name such as `llama-2.q4_0`, what follows the dot is no suffix.
    return f"{source.stem if source.suffix.lower() in ('.bin', '.ggml') else source.name}.gguf"


def _configured_eps(weights: Path) -> float | None:
    """The `rms_norm_eps` of a config that names these weights, as 2023 configs for Llama 2 had to give."""
    files = sorted(path for path in weights.parent.iterdir() if path.suffix.lower() in (".yaml", ".yml"))
    for file in files:
        for config in _load(file):
            parameters = config.get("parameters")
            if isinstance(parameters, dict) and parameters.get("model") == weights.name:
                with suppress(ValueError):
                    if 0 < (eps := float(str(config.get("rms_norm_eps")))) < 1:
                        click.echo(printable(f"Taking rms_norm_eps {eps:g} from {file}"))
                        return eps
    return None


def _load(path: Path) -> list[dict[str, object]]:
    """The mappings in a YAML or JSON file. One that cannot be read gives an empty mapping."""
    try:
        found = yaml.load(path.read_bytes(), path)
    except (OSError, YardError):
        found = None
    return [item for item in (found if isinstance(found, list) else [found]) if isinstance(item, dict)] or [
        {}
    ]
