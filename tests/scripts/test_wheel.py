import json
import os
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from backends.llama.attention import build
from scripts.project import LOCK, ROOT
from tests.support import needs, weights
from tests.support import server as harness


@pytest.fixture
def installed(tmp_path):
    """The command of a new environment that holds our wheel and what it declares, and nothing else."""
    needs.DOWNLOAD.claim()
    native = json.loads(metadata.distribution("llama-cpp-python").read_text("direct_url.json") or "{}")
    if not native.get("url", "").endswith(".whl"):
        pytest.skip("needs the llama.cpp wheel that `make install` caches")
    pip, venv = [sys.executable, "-m", "pip", "-q"], tmp_path / "venv"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = ["--python", venv / "bin/python", "install", "--no-compile", "--only-binary=:all:", "-c", LOCK]
    subprocess.run([*pip, *install, native["url"], *tmp_path.glob("*.whl")], check=True)
    return venv / "bin/llamayard"


def test_the_built_wheel_answers_outside_the_checkout(installed, smollm2, serve, monkeypatch, tmp_path):
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)
    server = serve(command=[installed], PYTHON_BACKENDS="")
    weights.install(server, "smollm2")
    reply = server.openai.chat.completions.create(model="smollm2", messages=harness.HI, temperature=0)
    assert "Hello" in reply.choices[0].message.content
    harness.wait_for(lambda: (server.workers("smollm2")[0]["cpu_attention"] or {}).get("kernel"))
    assert server.workers("smollm2")[0]["cpu_attention"]["kernel"] in build.instruction_sets()
    assert "<title>" in server.http.get("/").text
    assert server.get("/openapi.json")["paths"]
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        folders = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert folders == {"gateway", "backends"}
    assert "smollm2-1.7b" in search_beside_a_models_module([installed], tmp_path / "app")


def test_a_checkout_finds_its_gallery_beside_a_users_models_module(tmp_path):
    assert "smollm2-1.7b" in search_beside_a_models_module(harness.LLAMAYARD, tmp_path / "app")


def search_beside_a_models_module(program, folder):
    """Run `llamayard search` with a `models.py` on PYTHONPATH, as a Django project has one."""
    folder.mkdir()
    (folder / "models.py").write_text("")
    variables = {"PYTHONPATH": str(folder), "LLAMAYARD_STATE_PATH": str(folder / "state")}
    command = [*program, "search"]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True, timeout=120)
