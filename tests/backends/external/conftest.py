import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server

FOREIGN = [sys.executable, str(Path(__file__).parents[2] / "support" / "foreign" / "server.py")]
RUN_FOREIGN = f'exec {shlex.join(FOREIGN)} "$@"'


class Listener:
    """The foreign server at an address. It keeps its port across restarts."""

    port = 0

    def start(self):
        self.process = subprocess.Popen([*FOREIGN, "--addr", self.address], stdout=subprocess.PIPE)
        with self.process.stdout as output:
            self.port = int(output.readline().split()[-1])

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"


def write_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="package")
def listener():
    listener = Listener()
    listener.start()
    yield listener
    listener.kill()


@pytest.fixture(scope="package")
def server(tmp_path_factory, listener):
    """Has a model named after each backend below."""
    folder = tmp_path_factory.mktemp("external")
    (folder / "plain").touch()
    targets = {
        "address": listener.address,
        "program": write_program(folder / "run me.sh", RUN_FOREIGN),
        "old": write_program(folder / "old.sh", f"{RUN_FOREIGN} --old"),
        "quitter": write_program(folder / "quitter.sh", "echo the licence has run out; exit 4"),
        "plain": folder / "plain",
    }
    server = Server(folder, EXTERNAL_GRPC_BACKENDS=",".join(f"{name}:{to}" for name, to in targets.items()))
    (server.models / "weights.bin").write_bytes(b"weights")
    for name in targets:
        server.add_model(name, server.models / "weights.bin", backend=name)
    yield server.start()
    server.stop()


@pytest.fixture
def programs(tmp_path):
    """`programs(script)` writes an executable; `programs()` one that runs the foreign server."""
    return lambda script=RUN_FOREIGN: write_program(tmp_path / "backend.sh", script)
