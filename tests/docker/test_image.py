import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from tests.support.server import clean_environment

ROOT = Path(__file__).parents[2]
ENTRYPOINT = ROOT / "docker/entrypoint.py"
FLAGS = {"--models-path", "--debug", "--threads", "--context-size", "--watchdog-idle"}
# The sample .env of 2023, with every line switched on.
VARIABLES_OF_2023 = {
    "CONTEXT_SIZE": 700,
    "THREADS": 1,
    "DEBUG": "true",
    "UPLOAD_LIMIT": 1,
    "PRELOAD_MODELS": "[]",
    "BUILD_TYPE": "cublas",
    "GO_TAGS": "stablediffusion",
    "REBUILD": "true",
}


@pytest.fixture(scope="module")
def translate():
    return runpy.run_path(str(ENTRYPOINT))["translate"]


@pytest.mark.parametrize(
    ("given", "command", "dropped"),
    [
        ("", "llamayard serve", ""),
        ("/usr/bin/local-ai", "llamayard serve", ""),
        ("./local-ai --debug --threads 4", "llamayard serve --debug --threads 4", ""),
        ("-models-path=/m --context-size -1", "llamayard serve --models-path=/m --context-size -1", ""),
        ("run phi-2 --enable-watchdog-idle", "llamayard serve phi-2 --watchdog-idle", ""),
        ("--localai-config-dir /c --p2p phi-2", "llamayard serve phi-2", "--localai-config-dir --p2p"),
        ("models install phi-2", "llamayard pull phi-2", ""),
        ("doctor --json", "llamayard doctor --json", ""),
        ("list", "llamayard list", ""),
        ("llamayard run phi-2", "llamayard run phi-2", ""),
        ("/bin/sh -c true", "/bin/sh -c true", ""),
    ],
)
def test_commands(translate, given, command, dropped):
    assert translate(given.split(), FLAGS) == (command.split(), dropped.split())


def test_a_command_with_no_twin_is_refused(translate):
    with pytest.raises(click.UsageError, match="`federated`"):
        translate(["federated"], FLAGS)


def health_check(**variables):
    return subprocess.run([ROOT / "docker/healthcheck.sh"], env=clean_environment(**variables), timeout=60)


def test_the_2023_command_and_variables_start_a_healthy_server(serve, monkeypatch, tmp_path):
    # The harness adds `serve`, which the shell takes as its own name and passes no further.
    command = f"exec '{sys.executable}' -P '{ENTRYPOINT}' /usr/bin/local-ai --backend-assets-path /a --p2p"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    server = serve(command=["sh", "-c", command], IMAGE_PATH=tmp_path / "images", **VARIABLES_OF_2023)
    server.add_scripted("m")
    assert server.get("/admin/models/m")["config"]["context_size"] == 700
    assert server.chat("m").status_code == 200
    for name in ("BUILD_TYPE", "GO_TAGS", "REBUILD", "--p2p"):
        assert server.log.count(f"{name} is ignored") == 1
    if shutil.which("curl"):
        assert health_check(ADDRESS=f":{server.port}").returncode == 0
        assert health_check(HEALTHCHECK_ENDPOINT=f"{server.url}/nonesuch").returncode != 0


def test_the_build_context_holds_what_the_dockerfile_copies():
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    context = {path for pattern in allowed for path in ROOT.glob(pattern)}
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    copies = [line for line in lines if line[:1] == ["COPY"] and line[1][0] not in "-."]
    sources = [source for line in copies for source in line[1:-1]]
    assert sources
    for source in sources:
        paths = list(ROOT.glob(source))
        assert paths, source
        assert all(context & {path, *path.parents} for path in paths), source


def test_the_cluster_builds_its_image_once_and_never_pulls_it():
    services = yaml.safe_load((ROOT / "docker-compose.cluster.yml").read_text())["services"]
    head = services.pop("head")
    assert head["build"] and head["pull_policy"] == "build"
    assert len(services) == 2
    for node in services.values():
        assert (node["image"], node["pull_policy"], node.get("build")) == (head["image"], "never", None)
        assert "head" in node["depends_on"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_the_compose_file(tmp_path):
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    (tmp_path / ".env").write_text("API_KEY=secret\n")

    def services(*flags):
        command = ["docker-compose", *flags, "config", "--format", "json"]
        output = subprocess.check_output(command, cwd=tmp_path, env=clean_environment(), timeout=60)
        return json.loads(output)["services"].values()

    # Both publish the same port, so each command must start only one.
    (cpu,), (gpu,) = services(), services("--profile", "gpu")
    assert json.loads(cpu["environment"]["PRELOAD_MODELS"]) == [{"id": "smollm2"}]
    assert cpu["environment"]["API_KEY"] == "secret"
    assert {volume["target"] for volume in cpu["volumes"]} == {"/models", "/state"}
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
