#!/opt/llamayard/bin/python -P
"""The image's entry point: it takes LocalAI's commands and flags as well as llamayard's."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Final

import click

from gateway import cli
from gateway.cli.serve import serve
from gateway.errors import YardError
from gateway.settings import sources

# Where LocalAI's images kept their models until 2025.
OLD_MODELS_PATH: Final = Path("/build/models")
MODELS_PATH: Final = Path("/models")
_PROGRAMS: Final = ("llamayard", "sh", "bash", "ray")
_MODEL_COMMANDS: Final = {"list": "search", "install": "pull"}
_OTHER_COMMANDS: Final = ("backends", "tts", "transcript", "sound-generation", "worker", "federated", "util")
_RENAMED: Final = {
    "--enable-watchdog-idle": "--watchdog-idle",
    "--enable-watchdog-busy": "--watchdog-busy",
    "--disable-web-ui": "--disable-webui",
}


def translate(words: list[str], flags: Collection[str]) -> tuple[list[str], list[str]]:
    """The command line to run, and the flags that were dropped because `serve` does not have them."""
    # The 2023 compose file passes the program's own path as the command.
    if words and Path(words[0]).name == "local-ai":
        words = words[1:]
    first, second = [*words, "", ""][:2]
    if Path(first).name in _PROGRAMS:
        return words, []
    if first == "models" and second in _MODEL_COMMANDS:
        return ["llamayard", _MODEL_COMMANDS[second], *words[2:]], []
    if first in ("models", *_OTHER_COMMANDS):
        raise click.UsageError(
            f"LocalAI's command `{first}` has no twin here. `llamayard --help` lists ours."
        )
    # Here `run` is LocalAI's word for serving; the terminal chat is `llamayard run`.
    if first != "run" and first in (*cli.COMMANDS, *cli.ALIASES, "--version", "--help", "-h"):
        return ["llamayard", *words], []
    kept, dropped = _sort_flags(words[1:] if first == "run" else words, flags)
    return ["llamayard", "serve", *kept], dropped


def _sort_flags(words: list[str], flags: Collection[str]) -> tuple[list[str], list[str]]:
    kept: list[str] = []
    dropped: list[str] = []
    may_be_its_value = False
    for word in words:
        if not word.lstrip("-")[:1].isalpha() or not word.startswith("-"):
            if not may_be_its_value:
                kept.append(word)
            may_be_its_value = False
            continue
        # Go's flags may have one dash.
        name, equals, value = f"--{word.lstrip('-')}".partition("=")
        name = _RENAMED.get(name, name)
        if name in flags:
            kept.append(name + equals + value)
        else:
            dropped.append(name)
        is_switch = name.startswith(("--disable-", "--enable-")) or name in ("--p2p", "--csrf", "--federated")
        may_be_its_value = name not in flags and not equals and not is_switch
    return kept, dropped


def _use_old_mount() -> None:
    if OLD_MODELS_PATH.is_dir() and not any(MODELS_PATH.glob("*")):
        os.chdir(OLD_MODELS_PATH.parent)
        if os.environ.get("MODELS_PATH") == str(MODELS_PATH):
            os.environ["MODELS_PATH"] = str(OLD_MODELS_PATH)


def ownership_note(folder: Path, loss: str) -> str | None:
    """What to do about a mounted folder that this user cannot write to."""
    if not folder.is_dir() or os.access(folder, os.W_OK | os.X_OK):
        return None
    status = folder.stat()
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        return f"{folder} is mounted read-only, so {loss}."
    return (
        f"{folder} belongs to user {status.st_uid} and the server runs as user {os.getuid()}, so {loss}. "
        f'Run the container as its owner (`user: "{status.st_uid}:{status.st_gid}"` in the compose file), '
        f"or give the folder away on the host (`chown -R {os.getuid()}`)."
    )


def _notes(command: list[str], dropped: list[str]) -> list[str | None]:
    given = serve.make_context("serve", command[2:], resilient_parsing=True).params
    paths = {name: given[f"setting_{name.lower()}"] for name in ("MODELS_PATH", "STATE_PATH")}
    flags = {name: values[-1] for name, values in paths.items() if values}
    try:
        # Not `load`: the server would inherit what that exports, and miss later changes to the files.
        settings, _ = sources.read(sources.of_this_process(flags))
    except YardError:
        return []  # `serve` is about to report it.
    return [
        *(f"{flag} is ignored: there is no such flag here." for flag in dropped),
        ownership_note(settings.models_path, "no model can be installed or deleted"),
        ownership_note(settings.state_path, "crash reports and saved prompts cannot be kept"),
    ]


def main() -> None:
    _use_old_mount()
    flags = {"--help", *(flag for parameter in serve.params for flag in parameter.opts)}
    try:
        command, dropped = translate(sys.argv[1:], flags)
    except click.UsageError as error:
        sys.exit(error.message)
    if command[:2] == ["llamayard", "serve"]:
        for note in filter(None, _notes(command, dropped)):
            print(f"llamayard: {note}", file=sys.stderr, flush=True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
