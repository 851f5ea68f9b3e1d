"""The servers in the race, each set up for the same weights, threads and parallelism."""

import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from benchmarks.chat import Client
from benchmarks.harness import LlamaServer, Llamayard, Server, program, wait_for

MODEL: Final = "racer"
CONTEXT: Final = 4096


@dataclass(frozen=True)
class Setup:
    context: int = CONTEXT
    # The tokens of KV cache that all requests share.
    pool: int = 4 * CONTEXT
    # Whether llamayard may speculate, as it does by default.
    speculation: bool = True


USUAL: Final = Setup()
# The servers run `minilm`, and not the race's weights.
EMBEDDINGS: Final = Setup(context=512, pool=4096)


class Entrant(ABC):
    def __init__(self, server: Server, weights: Path) -> None:
        self.server = server
        self.weights = weights
        self.client = Client(server.port, MODEL)

    @classmethod
    def runs(cls, workload: str, setup: Setup) -> bool:
        return True

    def prepare(self) -> None:  # noqa: B027
        """Runs once, after the first start."""

    @abstractmethod
    def unload(self) -> None:
        """Do what making room for another model does."""

    def reload(self) -> None:  # noqa: B027
        """Bring the model back, if a request alone would not."""


class Ours(Entrant):
    def __init__(self, weights: Path, threads: int, setup: Setup = USUAL) -> None:
        server = Llamayard(THREADS=threads, KEEP_ALIVE=-1)
        if setup == EMBEDDINGS:
            server.install("minilm")
        else:
            # `speculation: true` is not the default: it also gives a hybrid model snapshots.
            config: dict[str, Any] = {} if setup.speculation else {"speculation": False}
            if setup != USUAL:
                config["kv_pool"] = setup.pool
            server.add_model(MODEL, weights, context_size=setup.context, **config)
        super().__init__(server, weights)

    def unload(self) -> None:
        self.server.http.post("/backend/shutdown", json={"model": MODEL}).raise_for_status()
        wait_for(lambda: not self.server.http.get("/admin/workers").json(), "the worker to stop")


class OtherInstall(Ours):
    """Another release or build of llamayard."""

    def __init__(self, weights: Path, threads: int, setup: Setup = USUAL) -> None:
        super().__init__(weights, threads, setup)
        self.server.command = (program("other-llamayard") or "", "serve")


class Upstream(Entrant):
    extra_flags: tuple[str, ...] = ()

    def __init__(self, weights: Path, threads: int, setup: Setup = USUAL) -> None:
        flags = ("-c", str(setup.pool), "-t", str(threads), "-np", "8", *self.extra_flags)
        kind = ("--embeddings", "-ub", str(setup.context)) if setup == EMBEDDINGS else ("-kvu",)
        super().__init__(LlamaServer(weights, *flags, *kind), weights)

    def unload(self) -> None:
        self.server.stop()

    def reload(self) -> None:
        self.server.start()


class Speculating(Upstream):
    extra_flags = ("--spec-type", "ngram-simple")

    @classmethod
    def runs(cls, workload: str, setup: Setup) -> bool:
        # The others are all prompt, where drafts change nothing, or are run without speculation.
        return workload in ("decode", "crowd", "rewrite", "extract", "repeat")


class SpeculatingAcrossRequests(Upstream):
    extra_flags = ("--spec-type", "ngram-mod")

    @classmethod
    def runs(cls, workload: str, setup: Setup) -> bool:
        return workload == "repeat"


class Ollama(Entrant):
    def __init__(self, weights: Path, threads: int, setup: Setup = USUAL) -> None:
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
        lines = (f"FROM {weights}", f"PARAMETER num_ctx {setup.context}", f"PARAMETER num_thread {threads}")
        (server.folder / "Modelfile").write_text("\n".join(lines))
        super().__init__(server, weights)

    @classmethod
    def runs(cls, workload: str, setup: Setup) -> bool:
        # The other setups need a shared KV cache or `ignore_eos`, or have another model.
        return setup == USUAL

    def _run(self, verb: str) -> None:
        command = (self.server.command[0], verb, MODEL)
        subprocess.run(command, cwd=self.server.folder, env=self.server.env, capture_output=True, check=True)

    def prepare(self) -> None:
        self._run("create")

    def unload(self) -> None:
        self._run("stop")
        wait_for(lambda: not self.server.http.get("/api/ps").json()["models"], "Ollama to unload")


Kind = type[Ours] | type[Upstream] | type[Ollama]
OURS: Final = "llamayard"
# Name: the program that it needs, and how to set it up.
PEERS: Final[dict[str, tuple[str, Kind]]] = {
    "llama-server": ("llama-server", Upstream),
    "ollama": ("ollama", Ollama),
    "llama-server-ngram": ("llama-server", Speculating),
    "llama-server-ngram-mod": ("llama-server", SpeculatingAcrossRequests),
    "other-llamayard": ("other-llamayard", OtherInstall),
}
# Our time is set against the faster of these; the rest are shown beside them.
BASELINES: Final = ("llama-server", "ollama", "other-llamayard")
