"""The colours of the statuses that `check` and `doctor` print."""

from typing import Final

import click

_COLOURS: Final = {
    "honoured": "green",
    "ok": "green",
    "ignored": "yellow",
    "warning": "yellow",
    "unchecked": "yellow",
}


def coloured(status: str, width: int = 0) -> str:
    return click.style(status.ljust(width), fg=_COLOURS.get(status, "red"))
