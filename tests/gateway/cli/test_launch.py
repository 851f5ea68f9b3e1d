"""`llamayard launch`, with a stand-in for the agent. tests/e2e/clients/test_agents.py runs the real ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from gateway.agents import AGENTS, CLAUDE_BUFFER_TOKENS, Target
from tests.support.server import LLAMAYARD, Server, clean_environment, llamayard
from tests.support.tiny_models import write_tiny_model

STAND_IN = f"""#!{sys.executable}
import json, os, signal, sys, urllib.request

def on_interrupt(*_):
    url = os.environ["ANTHROPIC_BASE_URL"] + "/healthz"
    print("interrupted", urllib.request.urlopen(url).status, flush=True)

signal.signal(signal.SIGINT, on_interrupt)
print(json.dumps({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}), flush=True)
sys.exit(int(sys.stdin.readline() or 0))
"""
KEYS = {"API_KEY": "user-key", "ADMIN_KEY": "admin-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("launch"), **KEYS)
    server.add_scripted("large", context_size=40_000)
    server.add_scripted("medium", context_size=20_000)
    server.add_scripted("unknown")
    server.add_scripted("broken", {"exit_at_load": True}, context_size=20_000)
    yield server.start()
    server.stop()


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name in AGENTS:
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    return str(folder)


def launch(server, *arguments, stdin="", **env):
    env = KEYS | {"ADDRESS": f"127.0.0.1:{server.port}"} | env
    return llamayard("launch", *arguments, cwd=server.folder, env=env, stdin=stdin)


def test_the_agent_gets_the_only_suitable_model_and_no_key_but_ours(server, stand_ins):
    vendor = dict.fromkeys(
        ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK"), "vendor"
    )
    result = launch(server, "claude", "--", "-p", "--model", stdin="7\n", PATH=stand_ins, **vendor)
    assert result.returncode == 7, result.stderr
    arguments, variables = json.loads(result.stdout).values()
    assert arguments[-2:] == ["-p", "--model"]
    assert not vendor.keys() & variables.keys()
    assert variables["ANTHROPIC_AUTH_TOKEN"] == "user-key"
    assert variables["ANTHROPIC_BASE_URL"] == server.url
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "large"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(40_000 + CLAUDE_BUFFER_TOKENS)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["claude", "--model", "medium"], ["32768 tokens, but 'medium' has 20000", "`context_size: 32768`"]),
        (["codex"], ["broken, large, medium", "--model"]),
        (["codex", "--model", "unknown"], ["does not know the context size", "`context_size`"]),
        (["codex", "--model", "larg"], ["'larg'", "large"]),
        (["codex", "--model", "broken"], ["'broken'", "load"]),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_the_agent_starts(server, stand_ins, arguments, words):
    result = launch(server, *arguments, PATH=stand_ins)
    assert (result.returncode, result.stdout) == (1, "")
    assert all(word in result.stderr.partition("Error: ")[2] for word in words), result.stderr


def test_a_missing_agent_is_named_with_its_package(tmp_path):
    result = llamayard("launch", "opencode", cwd=tmp_path, env={"PATH": tmp_path})
    assert result.returncode == 1
    assert "`npm install -g opencode-ai`" in result.stderr


def test_print_gives_a_script_that_does_the_same_and_holds_no_key(server, stand_ins):
    arguments = ("--model", "medium", "--", "exec", "it's $HOME")
    script = launch(server, "codex", "--print", *arguments, PATH=server.folder).stdout
    assert not any(key in script for key in KEYS.values())
    environment = clean_environment(PATH=stand_ins, **KEYS)
    printed = json.loads(subprocess.check_output(["/bin/sh", "-c", script], env=environment, input=b""))
    launched = json.loads(launch(server, "codex", *arguments, PATH=stand_ins).stdout)
    assert printed["arguments"] == launched["arguments"]
    assert printed["variables"]["YARD_API_KEY"] == launched["variables"]["YARD_API_KEY"] == "user-key"


def test_codex_reads_any_model_name_as_a_string():
    for name in ("7", 'a "b"\\c', "模型🦙"):
        pairs = AGENTS["codex"].setup(Target("http://127.0.0.1:1", name, 32768, False)).arguments[1::2]
        assert tomllib.loads("\n".join(pairs))["model"] == name


@pytest.mark.slow
def test_weights_with_no_config_suit_and_their_server_lives_as_long_as_the_agent(tmp_path, stand_ins):
    (tmp_path / "models").mkdir()
    write_tiny_model(tmp_path / "models" / "tiny.gguf", context_size=32_768)
    process = subprocess.Popen(
        [*LLAMAYARD, "launch", "claude"],
        cwd=tmp_path,
        env=clean_environment(
            PATH=stand_ins, ADDRESS="127.0.0.1:0", STATE_PATH=tmp_path / "state", THREADS=1
        ),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    with process:
        variables = json.loads(process.stdout.readline())["variables"]
        assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(32_768 + CLAUDE_BUFFER_TOKENS)
        # Ctrl-C, as a terminal sends it.
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == b"interrupted 200\n"
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(variables["ANTHROPIC_BASE_URL"]).port))
    assert "listening on" in (tmp_path / "state" / "launch.log").read_text()
