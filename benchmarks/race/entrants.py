"""The servers in the race, each set up for the same weights, threads and parallelism."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Final

from benchmarks.chat import Client
from benchmarks.harness import LlamaServer, Llamayard, Server, program, wait_for

MODEL: Final = "racer"
CONTEXT: Final = 4096


class Entrant(ABC):
    def __init__(self, server: Server) -> None:
        self.server = server
        self.client = Client(server.port, MODEL)

    def runs(self, workload: str) -> bool:
        return True

    def prepare(self) -> None:  # noqa: B027
        """Runs once, after the first start."""

    @abstractmethod
    def unload(self) -> None:
        """Do what making room for another model does."""

    def reload(self) -> None:  # noqa: B027
        """Bring the model back, if a request alone would not."""


class Ours(Entrant):
    def __init__(self, weights: Path, threads: int) -> None:
        server = Llamayard(THREADS=threads, KEEP_ALIVE=-1)
        server.add_model(MODEL, weights, context_size=CONTEXT)
        super().__init__(server)

    def unload(self) -> None:
        self.server.http.post("/backend/shutdown", json={"model": MODEL}).raise_for_status()
        wait_for(lambda: not self.server.http.get("/admin/workers").json(), "the worker to stop")


class OtherInstall(Ours):
    """Another release or build of llamayard."""

    def __init__(self, weights: Path, threads: int) -> None:
        super().__init__(weights, threads)
        self.server.command = (program("other-llamayard") or "", "serve")


class Upstream(Entrant):
    extra_flags: tuple[str, ...] = ()

    def __init__(self, weights: Path, threads: int) -> None:
        flags = ("-c", str(4 * CONTEXT), "-t", str(threads), "-np", "8", "-kvu", *self.extra_flags)
        super().__init__(LlamaServer(weights, *flags))

    def unload(self) -> None:
        self.server.stop()

    def reload(self) -> None:
        self.server.start()


class Speculating(Upstream):
    extra_flags = ("--spec-type", "ngram-simple")

    def runs(self, workload: str) -> bool:
        # The others are all prompt, where drafts change nothing.
        return workload in ("decode", "crowd", "rewrite", "extract")


class Ollama(Entrant):
    def __init__(self, weights: Path, threads: int) -> None:
        server = Server()
        server.health = "/api/version"
        server.command = (program("ollama") or "ollama", "serve")
        server.env = {
            "HOME": str(server.folder),
            "OLLAMA_HOST": server.url,
            "OLLAMA_MODELS": str(server.folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": "8",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        lines = (f"FROM {weights}", f"PARAMETER num_ctx {CONTEXT}", f"PARAMETER num_thread {threads}")
        (server.folder / "Modelfile").write_text("\n".join(lines))
        super().__init__(server)

    def _run(self, verb: str) -> None:
        command = (self.server.command[0], verb, MODEL)
        subprocess.run(command, cwd=self.server.folder, env=self.server.env, capture_output=True, check=True)

    def prepare(self) -> None:
        self._run("create")

    def unload(self) -> None:
        self._run("stop")
        wait_for(lambda: not self.server.http.get("/api/ps").json()["models"], "Ollama to unload")


OURS: Final = "llamayard"
# Name: the program that it needs, and how to set it up.
PEERS: Final[dict[str, tuple[str, Callable[[Path, int], Entrant]]]] = {
    "llama-server": ("llama-server", Upstream),
    "ollama": ("ollama", Ollama),
    "llama-server-ngram": ("llama-server", Speculating),
    "other-llamayard": ("other-llamayard", OtherInstall),
}
# Our time is set against the faster of these; the rest are shown beside them.
BASELINES: Final = ("llama-server", "ollama", "other-llamayard")
