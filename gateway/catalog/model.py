"""What the rest of the gateway knows about a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.catalog.weights.gguf import GgufFacts
from gateway.errors import YardError


@dataclass(frozen=True)
class Download:
    """A file that a config asks for. `filename` is relative to the models folder."""

    filename: str
    uri: str
    sha256: str = ""


@dataclass(frozen=True)
class Model:
    """One model as its files stood when it was looked up. Copy `spec` before changing it."""

    name: str
    backend: str
    entry: str
    extra: str
    path: Path | None
    weights: Path | None
    files: tuple[Path, ...]
    spec: pb.ModelSpec
    # No config or setting gave the context size, so it is fitted to the memory.
    context_is_default: bool
    # Neither the config nor THREADS gave a number, so a launcher may adapt it to the worker's machine.
    threads_are_default: bool
    fingerprint: str
    abilities: frozenset[str]
    facts: GgufFacts | None
    keep_alive_s: float
    pinned: bool
    replicas: int
    downloads: tuple[Download, ...]
    # The values in effect, nested as in YAML; `sources` has the origin of each by its dotted key.
    config: dict[str, Any]
    sources: dict[str, str]
    config_warnings: tuple[str, ...]
    # Why a file that it names would not load.
    file_warnings: tuple[str, ...]
    # A default context may grow from the one in `spec` to this size.
    max_context: int = 0
    # Set only in listings, on the entry that stands for an alias.
    alias_of: str = ""

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.config_warnings + self.file_warnings


@dataclass(frozen=True)
class Broken:
    name: str
    path: Path
    error: YardError
