import os
import socket

import pytest

from gateway.doctor import host
from gateway.machine import Memory
from gateway.settings import Settings


@pytest.mark.parametrize(
    ("wanted", "usable", "quota", "status"),
    [(0, 8, None, "ok"), (2, 2, 2.0, "ok"), (14, 2, 2.0, "warning"), (0, 1, 0.5, "warning")],
)
def test_threads(wanted, usable, quota, status):
    assert host.threads(wanted, usable, quota).status == status


def test_memory():
    assert host.memory(Memory(2**33, 2**32)).message == "4.0 GiB of 8.0 GiB free"
    assert host.memory(Memory(2**33, 2**26)).status == "warning"


def test_folders_are_judged_without_being_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (locked := tmp_path / "locked").mkdir()
    # Tests may run as root, whom no mode bit stops.
    monkeypatch.setattr(os, "access", lambda path, mode: path != locked or mode != os.W_OK)
    settings = Settings(models_path=tmp_path / "new", state_path=locked / "a", image_path=tmp_path / "file/a")
    models, state, images = host.folders(settings)
    assert "not made yet" in models.message
    assert (state.status, images.status) == ("warning", "error")
    assert "crash reports" in state.message
    assert not settings.models_path.exists()


def test_a_port_that_another_program_holds():
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        settings = Settings(address=other.getsockname())
        (taken,) = host.port(settings)
    (free,) = host.port(settings)
    assert (taken.status, free.status) == ("error", "ok")
    assert "--address" in taken.remedy


def test_a_port_that_our_server_holds(serve):
    (finding,) = host.port(Settings(address=("127.0.0.1", serve().port)))
    assert (finding.status, "llamayard server" in finding.message) == ("ok", True)
