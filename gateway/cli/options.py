"""Settings as command-line flags."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gateway.settings import localai, sources, values

_ROWS = {row.name: row for row in sources.ROWS.values()}
_METAVARS: dict[object, str] = {
    values.address: "HOST:PORT",
    values.path: "PATH",
    values.count: "N",
    values.integer: "N",
    values.duration: "DURATION",
    values.deadline: "DURATION",
    values.size: "SIZE",
    values.words: "LIST",
    values.named_targets: "LIST",
    values.json_objects: "JSON",
    values.boolean: "[BOOL]",
}
BOOLEANS = {name for name, row in _ROWS.items() if row.parse is values.boolean} | localai.BOOLEANS
ALL_SETTINGS = (*_ROWS, *sorted(localai.NAMES))
# What a command needs to reach a running server.
CLIENT_SETTINGS = ("ADDRESS", "API_KEY")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _option(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    row = _ROWS.get(name)
    flags = [sources.flag_of(spelling) for spelling in (name, *(row.aliases if row else ()))]
    optional_value: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if name in BOOLEANS else {}
    return click.option(
        *flags,
        f"setting_{name.lower()}",
        multiple=True,
        hidden=row is None,
        help=f"{row.help}." if row else None,
        metavar=_METAVARS.get(row.parse) if row else None,
        **optional_value,
    )


def _joined(name: str, given: tuple[str, ...]) -> str:
    is_list = name in _ROWS and _ROWS[name].parse in (values.words, values.named_targets)
    return ",".join(given) if is_list else given[-1]


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add a flag for each named setting, and call the command with `settings`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(f"setting_{name.lower()}") for name in names}
            flags = {name: _joined(name, texts) for name, texts in given.items() if texts}
            settings, notes = sources.load(flags)
            click.get_current_context().meta.update(flags=flags, notes=notes)
            command(settings=settings, **arguments)

        for name in reversed(names):
            _option(name)(run)
        return run

    return decorate


def flag_given(name: str) -> bool:
    return name in click.get_current_context().meta["flags"]


def ignored_settings() -> list[str]:
    """Notes on the flags and variables that were given but have no effect."""
    return list(click.get_current_context().meta["notes"])
