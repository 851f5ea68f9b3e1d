"""`llamayard launch`: run a coding agent on a local model."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final
from urllib.parse import urlsplit

import click

from gateway.agents import AGENTS, ANY_KEY, Agent, Target
from gateway.cli.client import Client, path_segment
from gateway.cli.completion import model_names
from gateway.cli.options import CLIENT_SETTINGS, with_settings
from gateway.cli.private_server import needs_private_server, temporary_server
from gateway.errors import YardError
from gateway.logs import printable
from gateway.settings import Settings

LOG_NAME: Final = "launch.log"


@click.command()
@click.argument("name", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option(
    "--model", shell_complete=model_names, help="The model. It may be left out if only one suits the agent."
)
@click.option("--print", "print_only", is_flag=True, help="Print the set-up as shell commands instead.")
@with_settings("MODELS_PATH", *CLIENT_SETTINGS)
def launch(
    settings: Settings, name: str, arguments: tuple[str, ...], model: str | None, print_only: bool
) -> None:
    """Run a coding agent on a local model, and pass it ARGS. The agent's config files are not changed.

    If no server runs, or --models-path is given, one is started for as long as the agent runs.
    """
    agent = AGENTS[name]
    if not (print_only or shutil.which(name)):
        cause = f"{agent.title} is not installed: there is no `{name}` on PATH"
        raise YardError("not_found", cause, f"Run `npm install -g {agent.npm_package}`")
    # The agent never gets an admin key, so the checks go without one too.
    configured = Client(settings, key=(*settings.api_keys, "")[0])
    with contextlib.ExitStack() as cleanup:
        client = configured
        if needs_private_server(settings):
            log_path = None if print_only else settings.state_path / LOG_NAME
            client = cleanup.enter_context(temporary_server(settings, log_path))
        target = _target(client, agent, model or _only_suitable_model(client, agent), load=not print_only)
        if print_only:
            if client is not configured:
                _note(f"This needs a server at {configured.url}; start it with `llamayard serve`.")
            target = dataclasses.replace(target, url=configured.url)
        setup = agent.setup(target)
        command = [name, *setup.arguments, *arguments]
        variables = {**setup.variables, **_without_proxy(target.url)}
        removed = [key for key in os.environ if any(fnmatchcase(key, p) for p in agent.removed_variables)]
        if print_only:
            if removed:
                click.echo(shlex.join(["unset", *removed]))
            click.echo(agent.script(variables, command, needs_key=bool(settings.api_keys)))
            return
        _note(f"{agent.title} uses {target.model} at {target.url}, with a context of {target.context_size}.")
        kept = {key: value for key, value in os.environ.items() if key not in removed}
        status = _run(command, kept | variables | {agent.key_variable: (*settings.api_keys, ANY_KEY)[0]})
    sys.exit(status)


def _note(text: str) -> None:
    click.secho(printable(text), dim=True, err=True)


def _target(client: Client, agent: Agent, name: str, *, load: bool) -> Target:
    size = _context_size(client, name)
    capabilities = _capabilities(client, name)
    if "completion" not in capabilities:
        raise YardError("unsupported_operation", f"{name!r} cannot chat", "Name a chat model with --model")
    if load and (size is None or size >= agent.min_context_size):
        # Only a load settles the context, and an agent would hide its failure behind retries.
        _note(f"Loading {name}.")
        client.call("POST", "/api/generate", {"model": name, "stream": False})
        size = _context_size(client, name)
    agent.check_context(name, size)
    return Target(client.url, name, size or 0, "vision" in capabilities)


def _context_size(client: Client, name: str) -> int | None:
    size: int | None = client.call("GET", f"/v1/models/{path_segment(name)}").get("max_model_len")
    return size


def _capabilities(client: Client, name: str) -> list[str]:
    return list(client.call("POST", "/api/show", {"model": name})["capabilities"])


def _only_suitable_model(client: Client, agent: Agent) -> str:
    listed: list[dict[str, Any]] = client.call("GET", "/v1/models")["data"]
    sizes = {
        model["id"]: model.get("max_model_len") or 0
        for model in listed
        if "completion" in _capabilities(client, model["id"])
    }
    if not sizes:
        from gateway.cli.server_folder import folder_of

        remedy = "Find one with `llamayard search` and `llamayard pull` it, or choose another MODELS_PATH"
        raise YardError(
            "model_not_found", printable(f"There is no chat model in {folder_of(client)}"), remedy
        )
    suitable = [name for name, size in sizes.items() if size >= agent.min_context_size]
    if len(suitable) > 1:
        cause = f"Several models suit {agent.title}: {printable(', '.join(suitable))}"
        raise YardError("invalid_request", cause, "Name one with --model")
    # If none suits, the one that comes nearest is refused with its remedy.
    return str(max(sizes, key=sizes.__getitem__))


def _without_proxy(url: str) -> dict[str, str]:
    """The checks reached the server directly, so the agent does too."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts != "*":
        hosts = ",".join(filter(None, (hosts, urlsplit(url).hostname)))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), hosts)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the agent to its end, and return its exit status as a shell gives it."""
    # The terminal sends these to the agent too. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise YardError(
            "not_found", f"`{command[0]}` cannot run: {error.strerror}", "Install it again"
        ) from None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    status = process.wait()
    return status if status >= 0 else 128 - status
