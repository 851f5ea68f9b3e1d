"""The colours of the words that `check` and `doctor` judge with."""

from typing import Final

import click

_COLOURS: Final = {"honoured": "green", "ok": "green", "ignored": "yellow", "warning": "yellow"}


def coloured(verdict: str, width: int = 0) -> str:
    return click.style(verdict.ljust(width), fg=_COLOURS.get(verdict, "red"))
