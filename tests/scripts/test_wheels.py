"""pip is a shell script here, since a real build takes minutes."""

import pytest

from scripts import project, wheels

LLAMA = "llama-cpp-python==0.3.38"
PIP = """#!/bin/sh
while [ "$1" != -w ]; do shift; done
mkdir -p "$2" && touch "$2/llama.whl"
echo "[2/2] Linking"
exit $PIP_STATUS
"""


def test_only_a_finished_build_enters_the_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").touch()
    venv = project.Venv(tmp_path)
    venv.python.write_text(PIP)
    venv.python.chmod(0o755)
    monkeypatch.setattr(wheels, "CACHE", tmp_path / "wheel cache")
    for name, value in {"CC": "sh", "CXX": "sh", "PIP_STATUS": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(wheels.CompileError, match="Linking\nCompiling llama-cpp-python"):
        wheels.wheel(venv, LLAMA, "cpu")
    assert [path.suffix for path in wheels.CACHE.iterdir()] == [".log"]
    monkeypatch.setenv("PIP_STATUS", "0")
    assert wheels.wheel(venv, LLAMA, "cpu") == wheels.cache_folder(LLAMA, "cpu", False) / "llama.whl"
    assert "2 of 2 files" in capsys.readouterr().out
