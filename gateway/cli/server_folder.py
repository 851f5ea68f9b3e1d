"""Which folder a command installs into, given that a running server may read another."""

import dataclasses
import os
from pathlib import Path

import click

from gateway.catalog.location import folder_id, nearest_existing
from gateway.cli.client import Client
from gateway.cli.options import is_set
from gateway.cli.output import warn
from gateway.errors import YardError
from gateway.health import is_up
from gateway.logs import printable
from gateway.settings import Settings


def with_install_folder(settings: Settings) -> Settings:
    """Take the server's folder if the user has chosen none. Otherwise warn if the two differ."""
    if not is_up(settings.address):
        return settings
    client, own = Client(settings), settings.models_path
    is_chosen = is_set("MODELS_PATH") or os.path.lexists(own)
    try:
        reply = client.call("GET", "/admin/folder")
    except YardError as error:
        reason = error.cause.partition(". ")[0]
        remedy = "Set ADMIN_KEY or API_KEY to let this command ask it, or name the folder with --models-path"
        # Without its key, nothing suggests that a folder that the user has named is the wrong one.
        if not is_set("MODELS_PATH"):
            warn(f"the server at {client.url} may not read {own}. It did not say: {reason}. {remedy}.")
        return settings
    served = Path(reply["models_path"])
    if reply["id"] == folder_id(own):
        return settings
    if not served.is_absolute() or reply["id"] != folder_id(served):
        remedy = "This command cannot reach that folder. Install from the server's dashboard, or run it there"
    elif not os.access(nearest_existing(served), os.W_OK | os.X_OK):
        remedy = "You may not write there. Run this command as the server's user"
    elif is_chosen:
        remedy = "Name the server's folder with --models-path to install there"
    else:
        click.echo(printable(f"Using {served}, the folder of the server at {client.url}."), err=True)
        return dataclasses.replace(settings, models_path=served)
    warn(f"the server at {client.url} reads {served}, so it will not see a model in {own}. {remedy}.")
    return settings


def folder_of(client: Client) -> str:
    """The server's folder, for a message."""
    try:
        return f"the server's folder, {client.call('GET', '/admin/folder')['models_path']}"
    except YardError:
        # The command may lack the admin key, or the server may be an older one.
        return "the server's folder"
