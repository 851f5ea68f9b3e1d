"""Simulated GPUs: processes on loopback that llama.cpp reaches through ggml's RPC backend.

llama.cpp takes them for GPUs named RPC0, RPC1 and so on. They compute with the CPU's kernels, so they test
placement, memory and failures, but not speed or a real GPU's kernels. The protocol has no authentication,
which is why only the tests build it.
"""

import ctypes
import hashlib
import importlib.util
import mmap
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.support import llama_source, needs
from tests.support.weights import CACHE

HERE = Path(__file__).parent
MIB = 1 << 20
# A card ends with the test run, even one that is killed, because its standard input closes.
_SERVE = """
import ctypes, os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
ctypes.CDLL(sys.argv[1]).serve_card(os.fsencode(sys.argv[2]), int(sys.argv[3]))
"""


def driver():
    """card.cpp, compiled against the installed ggml."""
    needs.COMPILER.claim()
    return _compiled(llama_source.ggml_rpc())


@cache
def _compiled(ggml):
    libraries = Path(importlib.util.find_spec("llama_cpp").origin).resolve().with_name("lib")
    source = HERE / "card.cpp"
    label = hashlib.sha256(source.read_bytes() + os.fsencode(libraries)).hexdigest()[:12]
    path = CACHE / f"{ggml.name}-{label}.so"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            command = ["c++", "-std=c++17", "-O0", "-w", "-shared", "-fPIC", "-fno-access-control", source]
            command += [f"-I{ggml / folder}" for folder in ("include", "src", "src/ggml-rpc")]
            command += [f'-DLIBRARIES="{libraries}"', f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
            subprocess.run([*command, "-lggml", "-lggml-base", "-o", f"{path}.partial"], check=True)
            os.rename(f"{path}.partial", path)
    return path


class _State(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("port", "total", "taken", "allocated", "row_lists", "failures")
    )


class Card:
    """`taken` bytes belong to another program. Without `row_lists`, attention reads the whole KV cache."""

    def __init__(self, path, total, taken=0, row_lists=True):
        self.path = path
        with socket.create_server(("127.0.0.1", 0)) as listener, open(path, "w+b") as file:
            file.write(_State(listener.getsockname()[1], total, taken, 0, row_lists, 0))
            file.flush()
            self._state = _State.from_buffer(mmap.mmap(file.fileno(), 0))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SERVE, driver(), path, str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )

    @property
    def allocated(self):
        """The bytes of all buffers that workers hold on the card now."""
        return self._state.allocated

    def take(self, size):
        """Set the bytes that other programs hold."""
        self._state.taken = size

    def leave(self, size):
        """Let other programs take all but this many bytes, which include those that workers hold."""
        self.take(self._state.total - int(size))

    def fail(self):
        """Fail the next step, and then every step of that process, as Metal does after an error."""
        self._state.failures = 1

    def vanish(self):
        """Processes that use the card lose it, and later ones do not see it."""
        # Another test may get the same port.
        self._state.port = 0
        self._process.kill()
        self._process.communicate()


class Cards(list):
    """The cards of one machine, in the order in which llama.cpp lists them."""

    def __init__(self, folder):
        self._folder = folder

    def add(self, total, **options):
        self.append(Card(self._folder / f"card{len(self)}", total, **options))
        return self[-1]

    @property
    def env(self):
        """The variables with which a server, a command or any Python process sees the cards added so far."""
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(HERE / "site"), os.environ.get("PYTHONPATH")))),
            "SIMULATED_GPU_DRIVER": str(driver()),
            "SIMULATED_GPUS": os.pathsep.join(str(card.path) for card in self),
        }

    def close(self):
        for card in self:
            if card._process.returncode is None:
                card.vanish()
