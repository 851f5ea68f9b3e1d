"""No service manager runs under the tests, so stand-ins take its commands, and start the real server."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from gateway.cli import main, service
from gateway.cli.service import launchd, systemd
from gateway.health import is_up
from tests.support.server import wait_for

# What systemd or a shell would split, expand or unquote.
ODD = """a "b" 'c' $d %h \\n; é"""
STAND_IN = Path(__file__).parents[3] / "support" / "service_manager.py"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's home and working folder. Every folder and program of a service manager is inside it."""
    kept = {name: value for name, value in os.environ.items() if name in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    for name in list(os.environ):
        monkeypatch.delenv(name)
    (programs := tmp_path / "bin").mkdir()
    for name in ("systemctl", "loginctl", "launchctl", "sudo"):
        (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{STAND_IN}" {name} "$@"\n')
        (programs / name).chmod(0o755)
    for name, value in (kept | {"HOME": str(tmp_path), "PATH": f"{programs}:/usr/bin:/bin"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "system").mkdir()
    for manager in (systemd, launchd):
        monkeypatch.setattr(manager, "SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setattr(service, "_manager", systemd.Systemd)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if (tmp_path / "pid").exists():
        subprocess.run([programs / "systemctl", "stop"], check=True)


def command(*arguments, **variables):
    return CliRunner().invoke(main, ["service", *map(str, arguments)], env=variables, catch_exceptions=False)


def calls(home):
    return [
        line for line in (home / "calls").read_text().splitlines() if not re.search(" (show|print)", line)
    ]


@needs_systemd
@pytest.mark.parametrize("scope", ["--system", "--user"])
@pytest.mark.slow
def test_systemd_reads_the_unit_as_it_was_meant(home, monkeypatch, scope):
    (folder := home / ODD).mkdir()
    monkeypatch.chdir(folder)
    flags = ["--system"] * (scope == "--system") + ["--github-mirror", ODD, "--port", 9, "--debug", "a model"]
    printed = command("install", "--print", *flags, HF_HOME=ODD, KEEP_ALIVE="1h", HOST="stray").stdout
    (unit := home / "llamayard.service").write_text(printed)

    def verify(level):
        environment = os.environ | {"XDG_RUNTIME_DIR": str(home), "SYSTEMD_LOG_LEVEL": level}
        arguments = ["systemd-analyze", scope, "--man=no", "verify", unit]
        result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)
        return result.stdout + result.stderr

    assert "llamayard.service" not in verify("info")
    read = verify("debug").partition("-> Unit llamayard.service:")[2]
    assert f"WorkingDirectory: {folder}\n" in read
    assert f"Environment: HF_HOME={ODD}\n" in read
    assert "Environment: KEEP_ALIVE=1h\n" in read
    # systemd turns $$ into $ only when it starts the command.
    line = re.search(r"Command Line: (.* serve .*)", read)[1]
    words = [word.replace("\\$\\$", "$") for word in shlex.split(line)]
    assert words[:5] == [sys.executable, "-P", "-m", "gateway", "serve"]
    assert set(words[5:-2]) == {f"--github-mirror={ODD}", "--address=127.0.0.1:9", "--debug=true"}
    assert words[-2:] == ["--", "a model"]
    assert "kill -HUP" in read.partition("-> ExecReload:")[2]
    assert "stray" not in printed
    assert not (home / "calls").exists()


@pytest.mark.slow
@pytest.mark.parametrize("manager", [systemd.Systemd, launchd.Launchd])
def test_install_status_and_uninstall(home, monkeypatch, manager):
    monkeypatch.setattr(service, "_manager", manager)
    (home / ".env").write_text("API_KEY=from-the-file\n")
    assert (command("status").exit_code, command("uninstall").exit_code) == (3, 0)

    installed = command("install", "--port", 0)

    url = re.search(r"answers at (\S+), with the models in", installed.stdout)[1]
    assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
    assert "from-the-file" not in (unit := manager(False).path).read_text()
    status = command("status")
    assert (status.exit_code, url in status.stdout) == (0, True)
    assert ("with the machine" if manager is systemd.Systemd else "when you log in") in status.stdout

    assert command("uninstall").exit_code == 0
    assert not unit.exists()
    wait_for(lambda: not is_up(("127.0.0.1", httpx.URL(url).port)))


@pytest.mark.slow
def test_a_server_that_does_not_start_is_reported_and_sudo_makes_the_changes(home, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    (home / "fail").touch()
    result = command("install", "--system", "--port", 0)
    assert result.exit_code == 1
    assert "does not answer" in result.stderr
    assert "journalctl --unit llamayard" in result.stderr
    assert "User=54321\n" in (home / "system/llamayard.service").read_text()
    assert "sudo systemctl enable llamayard.service" in calls(home)
    status = command("status")
    assert (status.exit_code, "Answers  no" in status.stdout) == (3, True)


@pytest.mark.parametrize(
    ("flags", "variables", "env_file", "message"),
    [
        (["--api-key", "hunter2"], {}, "", "API_KEY comes from a flag or this shell"),
        ([], {"LLAMAYARD_ADMIN_KEY": "hunter2"}, "", "ADMIN_KEY comes from a flag or this shell"),
        ([], {"API_KEY": "hunter2"}, "API_KEY=other", "API_KEY comes from a flag or this shell"),
        ([], {"TEAM": "hunter2"}, "API_KEY=${TEAM}", "does not have this shell's variables"),
        (["--galleries", '[{"url": "https://me:hunter2@a.test"}]'], {}, "", "GALLERIES holds a password"),
        (["https://a.test/m.gguf?token=hunter2"], {}, "", "MODELS holds a password"),
        (["--tls-cert", "gone.pem"], {}, "", "gone.pem cannot be read"),
        (["--github-mirror", "a\x1bb"], {}, "", "control characters"),
    ],
)
def test_what_a_service_could_not_do_safely_is_refused(home, flags, variables, env_file, message):
    (home / ".env").write_text(env_file)
    result = command("install", *flags, **variables)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert "hunter2" not in result.output
    assert not (home / "calls").exists()


def test_a_token_of_the_shell_is_left_out_with_a_warning(home):
    result = command("install", "--print", "--host", "0.0.0.0", HF_TOKEN="hunter2", CUDA_VISIBLE_DEVICES="1")
    assert "hunter2" not in result.output
    assert "open to the network" in result.stderr
    assert "HF_TOKEN looks like a secret" in result.stderr
    assert "Environment=CUDA_VISIBLE_DEVICES=1\n" in result.stdout


@pytest.mark.parametrize("action", [["install", "--port", 0], ["uninstall"]])
def test_a_unit_that_the_user_wrote_is_left_alone(home, action):
    (unit := home / "system/llamayard.service").write_text("[Service]\n")
    assert "was not written by" in command(*action, "--system").stderr
    assert unit.read_text() == "[Service]\n"


def test_the_launchd_job(home, monkeypatch):
    monkeypatch.setattr(service, "_manager", launchd.Launchd)
    printed = command("install", "--print", "--system", "--github-mirror", "<a&b>", "--shutdown-grace", "1m")
    job = plistlib.loads(printed.stdout.encode())
    assert job["ProgramArguments"][5:] == ["--shutdown-grace=1m", "--github-mirror=<a&b>"]
    assert (job["WorkingDirectory"], job["ExitTimeOut"]) == (str(home), 90)
    assert job["UserName"]
