"""`llamayard pull`, `search` and `rm`."""

import asyncio
import json
import signal
import time
from collections.abc import Coroutine
from typing import Any, Final, TypeVar

import click

from gateway.cli.client import Client, path_segment
from gateway.cli.completion import model_names
from gateway.cli.options import CLIENT_SETTINGS, flag_given, json_option, with_settings
from gateway.cli.output import print_table, warn
from gateway.errors import YardError
from gateway.health import is_up
from gateway.logs import printable
from gateway.settings import Settings
from gateway.units import format_bytes

T = TypeVar("T")

_GALLERY_SETTINGS: Final = ("MODELS_PATH", "STATE_PATH", "GALLERIES", "GITHUB_MIRROR", "DOWNLOAD_TIMEOUT")
_ABOUT_CHARACTERS: Final = 80
_DELETION_WAIT_S: Final = 300.0


@click.command()
@click.argument("ref")
@click.option("--name", metavar="N", help="The model's name here.")
@click.option("--quantize", metavar="Q", help="For a repository: the quantisation, such as q4_k_m.")
@click.option("--force", is_flag=True, help="Replace files of that name that you wrote or edited.")
@with_settings(*_GALLERY_SETTINGS, *CLIENT_SETTINGS)
def pull(settings: Settings, ref: str, name: str | None, quantize: str | None, force: bool) -> None:
    """Install a model into the models folder. A download that was cut off is resumed.

    With no MODELS_PATH and no ./models, it uses the folder of the server on this machine.

    \b
    REF is one of:
      smollm2, gallery@name    an entry of a gallery; see `llamayard search`
      owner/repo:Q4_K_M        a GGUF on Hugging Face
      owner/repo               the same, or a safetensors repository to convert
      ollama://name:tag        a model in Ollama's registry
      https://..., github:...  a gallery definition, a model config or a weights file
    """
    from gateway.cli.progress import progress_display
    from gateway.cli.server_folder import with_install_folder
    from gateway.gallery.install.installer import Installer
    from gateway.gallery.resolve.recipe import request_for
    from gateway.net.fetch import Transient
    from gateway.net.url_policy import OPERATOR

    settings = with_install_folder(settings)
    installer, request = Installer(settings), request_for(ref, name, quantize)
    present = None if force else installer.installed_by(request)
    # Any other entry may have changed since, and is looked up again if its host answers.
    is_built_in = not settings.galleries and not set(ref) & set("@/")
    if not (present and is_built_in):
        try:
            with progress_display() as report:
                installed = run_cancellable(installer.install(request, OPERATOR, report, force))
        except Transient as error:
            if not present:
                raise
            warn(f"it was not checked for changes: {error.cause}")
        else:
            click.echo(printable(f"Installed {installed} in {settings.models_path}."))
            return
    click.echo(printable(f"{present} is installed already, in {settings.models_path}."))


@click.command()
@click.argument("words", nargs=-1)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Show only the first N.")
@json_option
@with_settings(*_GALLERY_SETTINGS)
def search(settings: Settings, words: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """List the gallery entries that hold all WORDS, and whether each runs here.

    Start with gallery@ to search one gallery; localai@ is LocalAI's own.
    """
    from gateway.gallery import search as searching
    from gateway.gallery.resolve.documents import Documents

    found = run_cancellable(searching.search(" ".join(words), limit, Documents(settings), settings))
    if as_json:
        # One entry a line: indenting a whole index would take a third of the command's time.
        click.echo("[" + ",\n ".join(map(json.dumps, found.entries)) + "]")
    elif found.entries:
        print_table(("NAME", "GALLERY", "SIZE", "RUNS HERE", "ABOUT"), map(_row, found.entries))
    elif not found.failures:
        click.echo("Nothing matches.")
    if found.total > len(found.entries):
        click.echo(f"These are the first {len(found.entries)} of {found.total}.", err=True)
    for failure in found.failures:
        warn(str(failure))
    if found.failures and not found.entries:
        raise SystemExit(1)


def _row(entry: dict[str, Any]) -> tuple[object, ...]:
    from gateway.gallery.search import NO_SIZE

    # The empty size says that already.
    reason = entry["reason"].partition(". ")[0].removeprefix(NO_SIZE)
    runs = {True: "yes", False: "no", None: "unknown"}[entry["runs_here"]]
    about = " ".join(str(entry.get("description", "")).split())
    about = about[: _ABOUT_CHARACTERS - 3] + "..." if len(about) > _ABOUT_CHARACTERS else about
    return (
        entry["name"],
        entry["gallery"]["name"],
        entry["size_bytes"] and format_bytes(entry["size_bytes"]),
        f"{runs}, installed" if entry.get("installed") else runs,
        reason or about,
    )


@click.command()
@click.argument("model", shell_complete=model_names)
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def rm(settings: Settings, model: str) -> None:
    """Delete MODEL's config, and those of its files in the models folder that no other model uses.

    It acts on the server, or on the folder if no server runs or --models-path is given.
    """
    if not flag_given("MODELS_PATH") and is_up(settings.address):
        _delete_on(Client(settings), model)
        click.echo(printable(f"Deleted {model}."))
    else:
        from gateway.gallery.install import removal

        click.echo(
            printable(f"Deleted {model}: {', '.join(run_cancellable(removal.delete(model, settings)))}.")
        )


def _delete_on(client: Client, model: str) -> None:
    job_id = client.call("POST", f"/models/delete/{path_segment(model)}")["uuid"]
    deadline = time.monotonic() + _DELETION_WAIT_S
    while not (job := client.call("GET", f"/models/jobs/{job_id}"))["processed"]:
        if time.monotonic() > deadline:
            cause = f"The server has not deleted {model} within {_DELETION_WAIT_S:g} s"
            raise YardError("conflict", cause, f"It goes on trying; see /models/jobs/{job_id}")
        time.sleep(0.05)
    if job["error"]:
        raise YardError(job["code"], job["error"], "")


def run_cancellable(work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM cancels the work as Ctrl-C does, so that a converter does not outlive the command."""

    async def run() -> T:
        task = asyncio.ensure_future(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(run())
    except asyncio.CancelledError:
        raise click.Abort from None
