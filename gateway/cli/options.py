"""Settings as command-line flags."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gateway.errors import YardError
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
    values.keys: "LIST",
    values.named_targets: "LIST",
    values.json_objects: "JSON",
    values.boolean: "[BOOL]",
}
BOOLEANS = {name for name, row in _ROWS.items() if row.parse is values.boolean} | localai.BOOLEANS
ALL_SETTINGS = (*_ROWS, *sorted(localai.NAMES))
# What a command needs to reach a running server.
CLIENT_SETTINGS = ("ADDRESS", "API_KEY")
# A command that has the flag of the first also reads the others.
_READ_WITH = {
    "API_KEY": ("ADMIN_KEY",),
    "MODELS_PATH": ("CONFIG_FILE", "PYTHON_BACKENDS", "EXTERNAL_GRPC_BACKENDS"),
}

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
    is_list = name in _ROWS and _ROWS[name].parse in (values.words, values.keys, values.named_targets)
    return ",".join(given) if is_list else given[-1]


def with_settings(*names: str, strict: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add a flag for each named setting, and call the command with `settings`.

    A bad value stops a `strict` command, unless it has a bare name that the command does not use.
    """
    used = {*names, *(other for name in names for other in _READ_WITH.get(name, ()))}
    uses_all = used >= _ROWS.keys()

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(f"setting_{name.lower()}") for name in names}
            flags = {name: _joined(name, texts) for name, texts in given.items() if texts}
            found, passed_over = sources.of_this_process(flags), []

            def on_fault(fault: sources.Fault) -> None:
                if strict and (uses_all or fault.spoils is None or fault.spoils & used):
                    raise fault.error
                passed_over.append(fault.error)

            settings, notes = sources.read(found, on_fault)
            sources.export(found)
            meta = {"flags": flags, "notes": notes, "given": found.given, "faults": passed_over}
            click.get_current_context().meta.update(meta)
            command(settings=settings, **arguments)

        for name in reversed(names):
            _option(name)(run)
        return run

    return decorate


def flag_given(name: str) -> bool:
    return name in click.get_current_context().meta["flags"]


def is_set(name: str) -> bool:
    """Whether a flag, a variable or a file gave this setting."""
    return name in click.get_current_context().meta["given"]


def faulty_settings() -> list[YardError]:
    """The faults that did not stop this command, and would stop `serve`."""
    return list(click.get_current_context().meta["faults"])


def ignored_settings() -> list[str]:
    """Notes on the flags and variables that were given but have no effect."""
    return list(click.get_current_context().meta["notes"])
