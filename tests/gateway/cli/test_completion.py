"""Presses Tab in real shells."""

import os
import pty
import select
import shlex
import shutil
import subprocess

import click
import pytest
from click.shell_completion import ShellComplete

from gateway.cli import main
from tests.support.server import LLAMAYARD, ServerFolder, clean_environment, wait_for

ODD = "odd $(touch pwned) name"
SHELLS = {
    "bash": (["--norc"], 'eval "$(llamayard completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -uD; eval "$(llamayard completion zsh)"'),
}


@pytest.fixture
def folder(tmp_path):
    folder = ServerFolder(tmp_path)
    for name in ("llama3:8b", "llama3:70b", ODD):
        folder.add_model(name, parameters={"model": "w.gguf"})
    return folder


@pytest.fixture
def environment(folder):
    """Its `llamayard` completes, but in place of running a command it writes down the arguments."""
    (program := folder.folder / "llamayard").write_text(
        f'#!/bin/sh\ncase "$1" in ""|completion) exec {shlex.join(LLAMAYARD)} "$@";; esac\n'
        "printf '%s|' \"$@\" >> typed; echo >> typed\n"
    )
    program.chmod(0o755)
    path = f"{folder.folder}:{os.environ['PATH']}"
    return clean_environment(PATH=path, HOME=folder.folder, ADDRESS="127.0.0.1:0", TERM="xterm")


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.slow
def test_tab_completes_names_with_colons_and_spaces(folder, environment, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    flags, setup = SHELLS[shell]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        [shell, *flags, "-i"], cwd=folder.folder, env=environment, start_new_session=True, **streams
    )
    typed = folder.folder / "typed"
    typed.touch()

    def enter(line):
        def has_run():
            if select.select([ours], [], [], 0)[0]:
                print(os.read(ours, 65536))
            return typed.read_text().endswith("\n")

        typed.write_text("")
        os.write(ours, f"{line}\n".encode())
        wait_for(has_run)
        return typed.read_text().strip()

    try:
        enter(f"{setup}; llamayard ready")
        assert enter("llamayard run llama3:7\t") == "run|llama3:70b|"
        assert enter("llamayard rm od\t") == f"rm|{ODD}|"
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert not (folder.folder / "pwned").exists()


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
@pytest.mark.slow
def test_fish(folder, environment):
    script = "llamayard completion fish | source; complete -C 'llamayard show llama3:'"
    output = subprocess.check_output(
        ["fish", "--no-config", "-c", script], cwd=folder.folder, env=environment, text=True
    )
    assert sorted(output.split()) == ["llama3:70b", "llama3:8b"]


def complete(line):
    *arguments, typed = line.split(" ")
    return [item.value for item in ShellComplete(main, {}, "llamayard", "").get_completions(arguments, typed)]


@pytest.mark.parametrize("command", ["run", "show", "stop", "rm", "launch claude --model", "check --fit"])
def test_each_command_that_takes_a_model_completes_it(folder, monkeypatch, command):
    monkeypatch.setenv("LLAMAYARD_ADDRESS", "127.0.0.1:0")
    monkeypatch.setenv("LLAMAYARD_MODELS_PATH", str(folder.models))
    assert complete(f"{command} lla") == ["llama3:70b", "llama3:8b"]


def test_commands_and_flags():
    assert complete("l") == ["launch", "ls", "list"]
    assert complete("service install --pri") == ["--print"]
    assert main.get_command(click.Context(main), "list").name == "ls"
