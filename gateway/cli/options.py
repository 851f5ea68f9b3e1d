"""Settings as command-line flags."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from gateway.address import url_of
from gateway.errors import YardError
from gateway.settings import Settings, http_backends, localai, sources, values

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
    http_backends.targets: "LIST",
    http_backends.keys: "LIST",
    values.json_objects: "JSON",
    values.boolean: "[BOOL]",
}
BOOLEANS = {name for name, row in _ROWS.items() if row.parse is values.boolean} | localai.BOOLEANS
ALL_SETTINGS = (*_ROWS, *sorted(localai.NAMES))
# What a command needs to reach a running server.
CLIENT_SETTINGS = ("ADDRESS", "API_KEY", "TLS_CERT")
# A command that has the flag of the first also reads the others.
_READ_WITH = {
    "API_KEY": ("ADMIN_KEY",),
    "MODELS_PATH": ("CONFIG_FILE", "PYTHON_BACKENDS", "EXTERNAL_GRPC_BACKENDS", "EXTERNAL_HTTP_BACKENDS"),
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
    is_list = name in _ROWS and _METAVARS.get(_ROWS[name].parse) == "LIST"
    return ",".join(given) if is_list else given[-1]


def _check_host(_: click.Context, __: click.Parameter, host: str | None) -> str | None:
    if host is None:
        return None
    bare = host.strip().strip("[]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}(%\w+)?", bare):
        raise click.BadParameter("expected a name or an IP address; give the port in --port.")
    return bare


# Flags only, since other programs set the variables HOST and PORT.
_HOST_AND_PORT = (
    click.option(
        "--port", type=click.IntRange(0, 65535), metavar="N", help="Replaces the port of --address."
    ),
    click.option("--host", callback=_check_host, metavar="HOST", help="Replaces the host of --address."),
)


def flags_in(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The settings among a command's parsed arguments."""
    given = {name: arguments.get(f"setting_{name.lower()}") for name in ALL_SETTINGS}
    return {name: _joined(name, texts) for name, texts in given.items() if texts}


def with_host_and_port(settings: Settings, arguments: Mapping[str, Any]) -> Settings:
    host, port = arguments.get("host"), arguments.get("port")
    address = (host or settings.address[0], settings.address[1] if port is None else port)
    if isinstance(settings.address, values.HttpsAddress):
        address = values.HttpsAddress(address)
    return dataclasses.replace(settings, address=address)


def with_settings(*names: str, strict: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add a flag for each named setting, and call the command with `settings`.

    A bad value stops a `strict` command, unless it has a bare name that the command does not use.
    """
    used = {*names, *(other for name in names for other in _READ_WITH.get(name, ()))}
    uses_all = used >= _ROWS.keys()

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = flags_in(arguments)
            for name in names:
                del arguments[f"setting_{name.lower()}"]
            found, passed_over = sources.of_this_process(flags), []

            def on_fault(fault: sources.Fault) -> None:
                if strict and (uses_all or fault.spoils is None or fault.spoils & used):
                    raise fault.error
                passed_over.append(fault.error)

            settings, notes = sources.read(found, on_fault)
            sources.export(found)
            parts = {part: arguments.pop(part) for part in ("host", "port") if "ADDRESS" in names}
            if any(part is not None for part in parts.values()):
                settings = with_host_and_port(settings, parts)
                url = url_of(*settings.address, isinstance(settings.address, values.HttpsAddress))
                flags["ADDRESS"] = url.removeprefix("http://")
                found.given.add("ADDRESS")
            meta = {"flags": flags, "notes": notes, "given": found.given, "faults": passed_over}
            click.get_current_context().meta.update(meta)
            command(settings=settings, **arguments)

        for name in reversed(names):
            for option in _HOST_AND_PORT if name == "ADDRESS" else ():
                option(run)
            _option(name)(run)
        return run

    return decorate


def given_flags() -> dict[str, str]:
    """The text of each setting that a flag gave."""
    return dict(click.get_current_context().meta["flags"])


def flag_given(name: str) -> bool:
    return name in given_flags()


def is_set(name: str) -> bool:
    """Whether a flag, a variable or a file gave this setting."""
    return name in click.get_current_context().meta["given"]


def faulty_settings() -> list[YardError]:
    """The faults that did not stop this command, and would stop `serve`."""
    return list(click.get_current_context().meta["faults"])


def ignored_settings() -> list[str]:
    """Notes on the flags and variables that were given but have no effect."""
    return list(click.get_current_context().meta["notes"])
