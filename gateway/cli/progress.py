"""An install's progress on standard error: bars on a terminal, and a few plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import click

from gateway.gallery.progress import Progress, Report
from gateway.logs import printable
from gateway.units import format_bytes

_MEASURED: Final = ("waiting", "downloading", "verifying", "unpacking", "converting", "quantizing")
_PLAIN_STEPS: Final = 5


@contextmanager
def progress_display() -> Iterator[Report]:
    with _bars() if sys.stderr.isatty() else _lines() as measure:

        def report(progress: Progress) -> None:
            if progress.phase in _MEASURED:
                measure(progress)
            elif progress.message:
                prefix = "Warning: " if progress.phase == "warning" else ""
                # Not click.echo: while bars are drawn, sys.stderr prints above them.
                print(printable(prefix + progress.message), file=sys.stderr)

        yield report


def _label(progress: Progress) -> str:
    verb = "Waiting for another process that installs" if progress.phase == "waiting" else progress.phase
    return printable(f"{verb.capitalize()} {progress.file}")


def _amount(progress: Progress) -> str:
    if progress.total_bytes:
        return f"{format_bytes(progress.completed_bytes)} of {format_bytes(progress.total_bytes)}"
    if progress.completed_bytes:
        return format_bytes(progress.completed_bytes)
    return f"{progress.fraction:.0%}" if progress.fraction else ""


@contextmanager
def _lines() -> Iterator[Report]:
    last: object = None

    def report(progress: Progress) -> None:
        nonlocal last
        # Small files would get a line for their start and another for their end.
        is_brief = progress.phase == "verifying" or 0 < progress.total_bytes < 8 * 1024**2
        step = (progress.phase, progress.file, 0 if is_brief else int(progress.share * _PLAIN_STEPS))
        if step != last and progress.phase != "verifying":
            last = step
            amount = format_bytes(progress.total_bytes) if is_brief else _amount(progress)
            click.echo(f"{_label(progress)}{amount and ': '}{amount}", err=True)

    yield report


@contextmanager
def _bars() -> Iterator[Report]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[amount]}"),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        label, task = "", bars.add_task("Looking it up", total=None, amount="")

        def report(progress: Progress) -> None:
            nonlocal label, task
            if label != _label(progress):
                bars.remove_task(task)
                label = _label(progress)
                task = bars.add_task(label, total=None, amount="")
            total = 1 if progress.share else None
            bars.update(task, total=total, completed=progress.share, amount=_amount(progress))

        yield report
