"""The server behind a model: starting it, finding out what it is, and noticing that it has hung."""

import asyncio
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from backends.errors import WorkerError
from backends.external.http import engines, wire
from backends.external.http.client import Client
from backends.external.program import EXIT_PATIENCE_S, EXIT_UNAVAILABLE, Program, end_worker, free_port
from backends.markers import MODEL_PLACEHOLDER, PORT_PLACEHOLDER
from backends.media.options import config_of
from backends.protocol import worker_pb2 as pb

LISTING_TIMEOUT_S: Final = 10
POLL_INTERVAL_S: Final = 0.1
MAX_NAMES_SHOWN: Final = 10
# Where a program finds its key. With one, other users of the machine cannot go around the gateway.
KEY_VARIABLES: Final = ("LLAMA_API_KEY", "VLLM_API_KEY", "LLAMAYARD_API_KEY")


class Upstream:
    def __init__(self, spec: pb.ModelSpec) -> None:
        self.spec, self.model = spec, spec.weights_name
        self.engine = engines.OTHER
        self.context_size, self.parallel = spec.llama.context_size, spec.parallel
        self.warnings: list[str] = []
        # llama-server leaves the tools out of the prompt if the chat template has no place for them.
        self.drops_tools = False
        self.program: Program | None = None
        url, key = spec.http.url, spec.http.key
        if spec.http.command:
            port, key = free_port(), key or secrets.token_urlsafe(32)
            url, self.program = f"http://127.0.0.1:{port}/v1", self._start(str(port), key)
        self.client = Client(spec, url, key)

    async def open(self) -> None:
        """The gateway's load watchdog bounds the wait for a program."""
        while True:
            try:
                listing = await self.client.ask("/models", None, wire.Listing, timeout_s=LISTING_TIMEOUT_S)
                break
            except WorkerError as error:
                if not self.program or error.code == "external_backend_misconfigured":
                    raise
            await asyncio.sleep(POLL_INTERVAL_S)
        self._read_listing(listing.data or [])
        if self.engine is engines.LLAMA_SERVER:
            # Further requests wait in our queue, where keys take turns, and not in the server's.
            with suppress(WorkerError):
                properties = await self.client.ask(
                    "/props", None, wire.Properties, at_root=True, timeout_s=LISTING_TIMEOUT_S
                )
                self.parallel = min(self.parallel, properties.total_slots or self.parallel)
                self.drops_tools = properties.chat_template_caps.get("supports_tools") is False

    async def check_program(self, error: WorkerError) -> None:
        """End the worker if its program is of no more use, which makes the crash report and a fresh start."""
        if not self.program:
            return
        is_gone = False
        if error.code in ("external_backend_unreachable", "external_backend_failed"):
            try:
                await self.client.ask("/models", None, wire.Listing, timeout_s=EXIT_PATIENCE_S)
            except WorkerError as probe:
                is_gone = probe.code == "external_backend_unreachable"
                await asyncio.sleep(EXIT_PATIENCE_S)
        silent_s = time.monotonic() - self.client.heard_at
        if is_gone or (
            error.code == "external_backend_timeout" and silent_s >= self.spec.http.stall_timeout_s
        ):
            end_worker(f"{self.spec.http.command[0]} no longer answers", EXIT_UNAVAILABLE)

    def _start(self, port: str, key: str) -> Program:
        name, *arguments = self.spec.http.command
        if not any(PORT_PLACEHOLDER in word for word in arguments):
            arguments += ["--host", "127.0.0.1", "--port", PORT_PLACEHOLDER]
        # The program starts in its own folder. Any other name is for it to resolve, as vLLM does on the Hub.
        weights = self.spec.weights
        is_local = weights and (weights.lower().endswith(".gguf") or Path(weights).exists())
        value = weights if is_local else self.model
        arguments = [
            word.replace(PORT_PLACEHOLDER, port).replace(MODEL_PLACEHOLDER, value) for word in arguments
        ]
        environment = {"PORT": port} | dict.fromkeys(KEY_VARIABLES, key)
        path = Path(shutil.which(name) or name)
        return Program(path, arguments, "EXTERNAL_HTTP_BACKENDS", environment, secret=key)

    def _read_listing(self, models: list[wire.ListedModel]) -> None:
        names = {self.model, f"{self.model}:latest", self.spec.weights}
        entry = next((each for each in models if names & {each.id, *(each.aliases or ())}), None)
        if models:
            self.engine = engines.BY_OWNER.get((entry or models[0]).owned_by or "", engines.OTHER)
        # llama-server answers with its one model whatever name it is given.
        if entry is None and len(models) == 1 and (self.program or self.engine is engines.LLAMA_SERVER):
            entry = models[0]
            if not self.spec.weights and Path(entry.id).name not in (self.model, f"{self.model}.gguf"):
                self._warn(f"The server's only model, {entry.id}, answers in place of {self.model}")
        if entry is None:
            listed = ", ".join(each.id for each in models[:MAX_NAMES_SHOWN]) or "nothing"
            self._warn(f"The server does not list {self.model}; it lists {listed}")
            return
        self.model = entry.id
        size = entry.max_model_len or (entry.meta and entry.meta.n_ctx)
        if size and self.context_size not in (0, size):
            self._warn(
                f"context_size in {config_of(self.spec)} is ignored: the server's context is {size} tokens"
            )
        self.context_size = size or self.context_size

    def _warn(self, text: str) -> None:
        self.warnings.append(self.client.failures.quote(text))
