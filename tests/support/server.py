"""A real `llamayard serve` on a free loopback port, in a folder of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import httpx
import yaml

from benchmarks.cluster.network import SUBNET
from gateway.settings.sources import NAMES, PREFIXES

LLAMAYARD = [sys.executable, "-P", "-m", "gateway"]
SCRIPTED = f"scripted:{Path(__file__).with_name('scripted.py')}:ScriptedBackend"
HI = [{"role": "user", "content": "Hi"}]


def wait_for(condition, timeout_s=60, what=None):
    """Poll until `condition()` is true, and return its value."""
    started = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started
        assert waited_s < timeout_s, f"timed out waiting for {what or condition}"
        # Most polls are requests, so a long wait polls less often and leaves the cores to other tests.
        time.sleep(min(0.02 + waited_s / 50, 0.1))
    return value


def clean_environment(**extra):
    """This process's environment without any setting that the developer's shell may hold."""
    settings = {prefix + name for prefix in PREFIXES for name in NAMES}
    kept = {name: value for name, value in os.environ.items() if name not in settings}
    # Hundreds of processes start in a run; each would compile the same modules again.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    if "HOME" in extra:
        kept.pop("XDG_CONFIG_HOME", None)
    return kept | {name: str(value) for name, value in extra.items()}


def llamayard(*arguments, cwd, env=None, stdin="", timeout_s=240):
    """Run the command to its end. It finds no server unless `env` gives an address."""
    defaults = {"ADDRESS": "127.0.0.1:0", "STATE_PATH": Path(cwd) / "state", "THREADS": 1, "COLUMNS": 200}
    return subprocess.run(
        [*LLAMAYARD, *map(str, arguments)],
        cwd=cwd,
        env=clean_environment(**defaults | (env or {})),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )


class ServerFolder:
    """The files of a server. A test that starts no server uses this alone, and so stays quick."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.models = self.folder / "models"
        self.state = self.folder / "state"
        self.models.mkdir(parents=True, exist_ok=True)

    def add_model(self, name, weights=None, **config):
        """Write `<name>.yaml`, with `weights` linked into the models folder."""
        if weights:
            link = self.models / Path(weights).name
            if not link.exists():
                link.symlink_to(weights)
            config["parameters"] = {"model": link.name, **config.get("parameters", {})}
        path = self.models / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"name": name, **config}))
        return path

    def add_scripted(self, name, script=None, **config):
        """Add a model that plays `script`; scripted.py lists its keys."""
        return self.add_model(
            name, backend="scripted", options=[f"script:{json.dumps(script or {})}"], **config
        )


class Server(ServerFolder):
    """`env` holds settings under any of their names, such as `KEEP_ALIVE="1s"`."""

    def __init__(self, folder, *flags, command=LLAMAYARD, **env):
        super().__init__(folder)
        self.command, self.flags = command, flags
        # One thread: several that spin at a barrier crawl on a busy machine.
        defaults = {"ADDRESS": "127.0.0.1:0", "THREADS": 1, "PYTHON_BACKENDS": SCRIPTED}
        self.env = defaults | {"MODELS_PATH": self.models, "STATE_PATH": self.state} | env
        self.process = None

    def start(self, ready=True):
        # The test cluster's addresses exist only inside its namespace. Outside, they are someone else's.
        is_clustered = str(self.env.get("RAY_ADDRESS", "")).startswith(SUBNET)
        assert not is_clustered or any("netns_gateway" in str(word) for word in self.command)
        with open(self.folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve", *self.flags],
                cwd=self.folder,
                env=clean_environment(**self.env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        scheme, port = wait_for(self._announced_port, what="the server to listen").groups()
        self.port, self.url = int(port), f"{scheme}://127.0.0.1:{port}"
        # No authority signs a test's certificate, so the time to load the root certificates would be wasted.
        self.http = httpx.Client(base_url=self.url, timeout=240, trust_env=False, verify=False)
        vars(self).pop("openai", None)
        if ready:
            wait_for(lambda: self.http.get("/readyz").status_code == 200, 240, "the preload")
        return self

    def _announced_port(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return re.search(r"listening on (https?)://\S+:(\d+)", self.log)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(60)
            finally:
                self.process.kill()

    def restart(self):
        self.stop()
        return self.start()

    @property
    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    @cached_property
    def openai(self):
        # The import takes a second, which a run that does not use this client should not wait for.
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=240)

    def chat(self, model, messages=HI, **fields):
        """POST a chat, and return the raw response."""
        return self.http.post("/v1/chat/completions", json={"model": model, "messages": messages, **fields})

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def workers(self, model=None):
        return [worker for worker in self.get("/admin/workers") if model in (None, worker["model"])]

    def cli(self, *arguments, **options):
        """Run a command against this server and its folders."""
        return llamayard(
            *arguments, cwd=self.folder, env=self.env | {"ADDRESS": f"127.0.0.1:{self.port}"}, **options
        )
