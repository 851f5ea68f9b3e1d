"""Plain tables and JSON on standard output, and warnings on standard error."""

import json
from collections.abc import Iterable, Sequence

import click

from gateway.logs import printable


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that `awk` and `grep` can read: no borders, and no cell is cut."""
    lines = [header, *([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def warn(text: str) -> None:
    click.echo(printable(f"Warning: {text}"), err=True)


def terminal_text(text: str) -> str:
    """Keep lines and tabs, and escape every other control character."""
    return "".join(character if character in "\n\t" else printable(character) for character in text)
