"""Real servers on loopback, and the models to give them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import yaml

LLAMAYARD = (sys.executable, "-P", "-m", "gateway")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamayard-benchmarks"
START_TIMEOUT_S = 300


def pulled(name: str) -> Path:
    """A folder that holds a built-in gallery model, fetched on first use."""
    folder = CACHE / name
    if not (folder / f"{name}.yaml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [*LLAMAYARD, "pull", name, "--models-path", str(folder)]
        subprocess.run(command, cwd=folder, check=True)
    return folder


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def wait_for(condition: Callable[[], object], what: str, timeout_s: float = START_TIMEOUT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.01)


def program(name: str) -> str | None:
    """Where a peer is: `llama-server` is named by LLAMA_SERVER, or found on PATH."""
    return os.environ.get(name.upper().replace("-", "_")) or shutil.which(name)


class Server:
    """A server process with a folder of its own. As a context manager, it runs for the block."""

    health = "/health"

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        self._folder = tempfile.TemporaryDirectory(prefix="llamayard-bench-")
        self.folder = Path(self._folder.name)
        self.command: Sequence[str] = ()
        self.env: dict[str, str] = {}

    def start(self) -> None:
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env={**os.environ, **self.env}, stdout=log, stderr=log
            )
        try:
            wait_for(self._is_ready, f"{self.command[0]} to start")
        except BaseException:
            self.stop()
            raise

    def _is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command[0]} exited:\n{self.log[-4000:]}")
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(self.health).status_code == 200
        return False

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.http.close()
        self._folder.cleanup()


class Llamayard(Server):
    """`settings` go by their variables' names, such as `THREADS=2`. Add models at any time."""

    health = "/readyz"

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self.models = self.folder / "models"
        self.models.mkdir()
        own = {"ADDRESS": f"127.0.0.1:{self.port}", "MODELS_PATH": self.models, "STATE_PATH": "state"}
        self.command = (*LLAMAYARD, "serve")
        self.env = {f"LLAMAYARD_{name}": str(value) for name, value in (own | settings).items()}
        # The user's own settings file must not shape a measurement.
        self.env["XDG_CONFIG_HOME"] = str(self.folder / "config")

    def install(self, name: str) -> None:
        """Add a built-in gallery model."""
        for file in pulled(name).iterdir():
            if file.suffix == ".yaml":
                shutil.copy(file, self.models)
            elif not file.name.startswith("."):
                (self.models / file.name).symlink_to(file)

    def add_model(self, name: str, weights: Path | None = None, **config: Any) -> None:
        if weights:
            link = self.models / weights.name
            if not link.exists():
                link.symlink_to(weights.resolve())
            config["parameters"] = {"model": link.name, **config.get("parameters", {})}
        (self.models / f"{name}.yaml").write_text(yaml.safe_dump({"name": name, **config}))


class LlamaServer(Server):
    """llama.cpp's own server."""

    def __init__(self, weights: Path, *flags: str) -> None:
        super().__init__()
        if not (path := program("llama-server")):
            raise SystemExit("Set LLAMA_SERVER to a llama-server; docs/performance.md says how to build it.")
        self.command = (path, "-m", str(weights), "--host", "127.0.0.1", "--port", str(self.port), *flags)
