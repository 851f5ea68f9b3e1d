"""`llamayard show`, with the sections and flags of `ollama show`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Final

import click

from gateway.cli.client import Client
from gateway.cli.completion import model_names
from gateway.cli.options import CLIENT_SETTINGS, json_option, with_settings
from gateway.cli.output import print_json, terminal_text
from gateway.cli.private_server import needs_private_server, private_server
from gateway.logs import printable
from gateway.settings import Settings

# A long system prompt or licence is cut to this in the summary. Its flag prints all of it.
_SUMMARY_LINES: Final = 2
Rows = Sequence[Sequence[object]]


@click.command()
@click.argument("model", shell_complete=model_names)
@click.option("--license", is_flag=True, help="Print only the licence.")
@click.option("--modelfile", is_flag=True, help="Print only the model as an Ollama Modelfile.")
@click.option("--parameters", is_flag=True, help="Print only the parameters.")
@click.option("--system", is_flag=True, help="Print only the system prompt.")
@click.option("--template", is_flag=True, help="Print only the chat template.")
@click.option("-v", "--verbose", is_flag=True, help="Add the metadata of the weights.")
@json_option
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def show(settings: Settings, model: str, verbose: bool, as_json: bool, **parts: bool) -> None:
    """Describe MODEL without loading it."""
    asked = [part for part, is_asked in parts.items() if is_asked]
    if len(asked) + as_json > 1:
        raise click.UsageError(
            f"Give only one of {', '.join(f'--{part}' for part in sorted(parts))} and --json."
        )
    with contextlib.ExitStack() as cleanup:
        is_private = needs_private_server(settings)
        client = cleanup.enter_context(private_server(settings)) if is_private else Client(settings)
        described = client.call("POST", "/api/show", {"model": model})
    if as_json:
        print_json(described)
    elif asked:
        click.echo(terminal_text(described[asked[0]]).removesuffix("\n"))
    else:
        for title, rows in _sections(described, verbose):
            _print_section(title, rows)


def _sections(described: dict[str, Any], verbose: bool) -> Iterator[tuple[str, Rows]]:
    details = described["details"]
    facts = {
        "architecture": details["family"],
        "parameters": details["parameter_size"],
        "context length": details.get("context_length"),
        "embedding length": details.get("embedding_length"),
        "quantization": details["quantization_level"],
        "based on": details["parent_model"],
    }
    yield "Model", [fact for fact in facts.items() if fact[1]]
    yield "Capabilities", [[capability] for capability in described["capabilities"]]
    yield "Parameters", [line.split(maxsplit=1) for line in described["parameters"].split("\n") if line]
    yield "Metadata", sorted(described["model_info"].items()) if verbose else []
    for part in ("system", "license"):
        lines = [line.strip() for line in described[part].splitlines() if line.strip()]
        shown = lines[:_SUMMARY_LINES] + ["..."] * (len(lines) > _SUMMARY_LINES)
        yield part.title(), [[line] for line in shown]


def _print_section(title: str, rows: Rows) -> None:
    if not rows:
        return
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    width = max(len(row[0]) for row in cells)
    click.echo(f"  {title}")
    for name, *values in cells:
        click.echo("    ".join(["", name.ljust(width), *values]).rstrip())
    click.echo()
