"""`llamayard keys` and `usage`. With no server running, they work on the state folder itself."""

import math
import time
from dataclasses import asdict
from typing import Any

import click

from gateway.address import connect_address, is_loopback
from gateway.cli.client import Client, path_segment
from gateway.cli.options import CLIENT_SETTINGS, flag_given, json_option, with_settings
from gateway.cli.output import print_json, print_table
from gateway.health import is_up
from gateway.keys.caller import Limits
from gateway.keys.owner import read_owner_key
from gateway.keys.store import KeyStore
from gateway.keys.usage import FIGURES, read_usage, start_of_day, tokens_by_key
from gateway.logs import printable
from gateway.settings import Settings, values

with_server = with_settings("STATE_PATH", "ADMIN_KEY", *CLIENT_SETTINGS)


def _server(settings: Settings) -> Client | None:
    """The server to ask. None if a state folder alone was named, or a local server is not running."""
    is_remote = not is_loopback(connect_address(*settings.address)[0])
    if flag_given("ADDRESS") or (not flag_given("STATE_PATH") and (is_remote or is_up(settings.address))):
        return Client(settings, key=read_owner_key(settings.state_path, settings.address))
    return None


class AddCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click gives an option one value, and --models takes every word up to the next option.
        spelled: list[str] = []
        for word in args:
            continues = spelled[-2:-1] == ["--models"] and not word.startswith("-")
            spelled += ["--models", word] if continues else [word]
        return super().parse_args(ctx, spelled)


@click.group()
def keys() -> None:
    """Make, list and remove named keys. Changes apply at once."""


@keys.command(cls=AddCommand)
@click.argument("name")
@click.option("--admin", is_flag=True, help="Let it manage the server and its keys.")
@click.option("--models", multiple=True, metavar="GLOB...", help="Allow only these models, such as 'qwen*'.")
@click.option("--tokens-per-day", type=int, metavar="N", help="Limit its prompt and completion tokens.")
@click.option("--max-parallel", type=int, metavar="N", help="Run at most N of its requests at once.")
@with_server
def add(
    settings: Settings,
    name: str,
    admin: bool,
    models: tuple[str, ...],
    tokens_per_day: int | None,
    max_parallel: int | None,
) -> None:
    """Make the key NAME, and print it once. From then on, every client of the server needs a key."""
    patterns = tuple(pattern.strip() for word in models for pattern in word.split(","))
    limits = Limits(patterns, tokens_per_day, max_parallel)
    if server := _server(settings):
        body = {"name": name, "admin": admin, **asdict(limits), "models": patterns or None}
        secret, where = server.call("POST", "/admin/keys", body)["key"], f"on {server.url}"
    else:
        store = KeyStore(settings.state_path)
        secret, where = store.add(name, admin, limits)[1], f"in {store.path}"
    click.echo(secret)
    click.echo(printable(f"Made the key {name!r} {where}. Keep it: it is not shown again."), err=True)


@keys.command("ls")
@json_option
@with_server
def list_keys(settings: Settings, as_json: bool) -> None:
    """List the named keys."""
    if server := _server(settings):
        rows = server.call("GET", "/admin/keys")
    else:
        today = tokens_by_key(read_usage(settings.state_path, start_of_day(time.time())))
        named = KeyStore(settings.state_path).read()
        rows = [key.describe() | {"tokens_today": today[key.name]} for key in named]
    if as_json:
        print_json(rows)
    elif rows:
        header = ("NAME", "ROLE", "MODELS", "TOKENS TODAY", "TOKENS PER DAY", "MAX PARALLEL", "CREATED")
        print_table(header, map(_key_row, rows))
    else:
        click.echo("No named keys. Make one with `llamayard keys add NAME`.")


def _key_row(key: dict[str, Any]) -> tuple[object, ...]:
    role, created = "admin" if key["admin"] else "user", time.localtime(key["created_at"])
    limits = key["tokens_today"], key["tokens_per_day"], key["max_parallel"]
    return key["name"], role, ",".join(key["models"]) or "*", *limits, time.strftime("%Y-%m-%d", created)


@keys.command("rm")
@click.argument("name")
@with_server
def remove(settings: Settings, name: str) -> None:
    """Remove the key NAME, and end its requests. Its usage is kept."""
    if server := _server(settings):
        server.call("DELETE", f"/admin/keys/{path_segment(name)}")
    else:
        KeyStore(settings.state_path).remove(name)
    click.echo(printable(f"Removed the key {name!r}."))


@click.command()
@click.option("--since", metavar="DURATION", help="Count only this last stretch of time, such as 12h or 7d.")
@json_option
@with_server
def usage(settings: Settings, since: str | None, as_json: bool) -> None:
    """Show the requests and tokens of each key and model. A key that is not an admin's sees its own."""
    try:
        last_s = values.duration(since) if since else math.inf
    except ValueError:
        raise click.BadParameter("expected a duration such as 12h or 7d", param_hint="--since") from None
    if server := _server(settings):
        rows = server.get_admin_or_own(f"usage?since={path_segment(since or '')}")
    else:
        rows = read_usage(settings.state_path, time.time() - last_s)
    if as_json:
        print_json(rows)
    elif rows:
        columns = ("key", "model", *FIGURES)
        header = [column.replace("_", " ").upper() for column in columns]
        print_table(header, ([row[column] for column in columns] for row in rows))
    else:
        click.echo("No requests in that time." if since else "No requests yet.")
