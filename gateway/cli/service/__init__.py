"""`llamayard service`: start the server with the machine."""

import contextlib
import os
import sys
import time
from typing import Final

import click
import psutil

from gateway import tls
from gateway.address import listen
from gateway.cli.options import ALL_SETTINGS, given_flags, ignored_settings, with_settings
from gateway.cli.output import warn
from gateway.cli.serve import ServeCommand
from gateway.cli.service.definition import define
from gateway.cli.service.launchd import Launchd
from gateway.cli.service.manager import Manager
from gateway.cli.service.systemd import Systemd
from gateway.errors import YardError
from gateway.health import answering_url
from gateway.logs import printable
from gateway.settings import Settings

START_TIMEOUT_S: Final = 60.0
# What `systemctl status` and init scripts give for a service that is not running.
NOT_RUNNING: Final = 3

_system_option = click.option(
    "--system", is_flag=True, help="The machine's service, in place of your own. Changing it needs sudo."
)


@click.group()
def service() -> None:
    """Run the server in the background, under systemd or launchd."""


@service.command(cls=ServeCommand)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@_system_option
@click.option("--print", "print_only", is_flag=True, help="Print the unit, and change nothing.")
@with_settings(*ALL_SETTINGS)
def install(settings: Settings, models: tuple[str, ...], system: bool, print_only: bool) -> None:
    """Install and start a service that runs `llamayard serve` as you, in this folder, with these flags."""
    manager = _manager(system)
    tls.server_context(settings)
    definition, warnings = define(settings, given_flags(), models)
    for warning in (*ignored_settings(), *warnings):
        warn(warning)
    text = manager.render(definition)
    if print_only:
        click.echo(text, nl=False)
        return
    manager.check_is_ours()
    if settings.address[1] not in (port for _, port in _listening(manager.state().pid)):
        listen(*settings.address).close()
    for warning in manager.install(text):
        warn(warning)
    url = _wait_until_up(manager)
    click.echo(printable(f"Installed {manager.path}."))
    click.echo(printable(f"The server answers at {url}, with the models in {settings.models_path}."))
    click.echo(f"Its log: {manager.log_command}")


@service.command()
@_system_option
def status(system: bool) -> None:
    """Show whether the service runs and answers. The exit status is 3 if it does not."""
    manager = _installed(system)
    if manager is None:
        click.echo("No service is installed. Install one with `llamayard service install`.")
        sys.exit(NOT_RUNNING)
    state = manager.state()
    url, is_hidden = _url_of(state.pid), bool(state.pid) and not _can_inspect(state.pid)
    rows = {
        "Unit": manager.path,
        "State": f"{state.description}, process {state.pid}" if state.pid else state.description,
        "Starts": state.starts,
        "Answers": url or ("not known, since it runs as another user" if is_hidden else "no"),
        "Log": manager.log_command,
    }
    for name, value in rows.items():
        click.echo(printable(f"{name:<8} {value}"))
    sys.exit(0 if url or is_hidden else NOT_RUNNING)


@service.command()
@_system_option
def uninstall(system: bool) -> None:
    """Stop the service and remove its unit. Models and settings stay."""
    if (manager := _installed(system)) is None:
        click.echo("No service is installed.")
        return
    manager.check_is_ours()
    manager.uninstall()
    click.echo(printable(f"Stopped the service, and removed {manager.path}."))


def _manager(system: bool) -> Manager:
    return Launchd(system) if sys.platform == "darwin" else Systemd(system)


def _installed(system: bool) -> Manager | None:
    """The user's own service, or else the machine's."""
    managers = map(_manager, [True] if system else [False, True])
    return next((manager for manager in managers if manager.path.exists()), None)


def _can_inspect(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.geteuid() in (0, psutil.Process(pid).uids().real)
    return True


def _listening(pid: int) -> list[tuple[str, int]]:
    with contextlib.suppress(psutil.Error):
        sockets = psutil.Process(pid).net_connections("tcp") if pid else []
        return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr]
    return []


def _url_of(pid: int) -> str | None:
    """Where this very process answers; another server could hold the configured address."""
    return next(filter(None, map(answering_url, _listening(pid))), None)


def _wait_until_up(manager: Manager) -> str:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (state := manager.state()).has_failed and time.monotonic() < deadline:
        if url := _url_of(state.pid):
            return url
        time.sleep(0.25)
    cause = f"{manager.path} is installed, but the server does not answer; its state is {state.description}"
    raise YardError("internal_error", cause, f"Read its log: {manager.log_command}")
