"""What the rest of the gateway knows about a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.protocol import worker_pb2 as pb
from gateway.catalog.weights.gguf import GgufFacts
from gateway.errors import YardError


def layered_sampling(*layers: pb.Sampling) -> pb.Sampling:
    """Each layer laid over those before it. Stop strings add up."""
    sampling = pb.Sampling()
    for layer in layers:
        sampling.MergeFrom(layer)
    return sampling


@dataclass(frozen=True)
class Download:
    """A file that a config asks for. `filename` is relative to the models folder."""

    filename: str
    uri: str
    sha256: str = ""


@dataclass(frozen=True)
class RequestDefaults:
    """What one config gives to requests that leave it unset."""

    sampling: pb.Sampling
    system_prompt: str
    # The Go templates print the system prompt themselves, so it is not sent as a message.
    system_is_variable: bool
    think: bool | None
    reasoning_effort: str
    reasoning_budget: int | None


@dataclass(frozen=True)
class Preset:
    """A config with `base`. Its `config` and `sources` are the base's, with its own keys laid over them."""

    name: str
    base: str
    path: Path | None
    config: dict[str, Any]
    sources: dict[str, str]
    warnings: tuple[str, ...]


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
    # Those of any presets first, and the model's own last.
    defaults: tuple[RequestDefaults, ...] = ()
    # Set if it was looked up through a preset. The other fields, `name` too, stay the base's.
    preset: Preset | None = None
    # Set only in listings, on an entry for an alias or a preset, to the name of the worker's model.
    alias_of: str = ""

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.config_warnings + self.file_warnings

    @property
    def preset_warnings(self) -> tuple[str, ...]:
        return self.preset.warnings if self.preset else ()

    @property
    def sampling(self) -> pb.Sampling:
        """What a request that sets nothing gets."""
        return layered_sampling(self.spec.sampling, *(layer.sampling for layer in reversed(self.defaults)))


@dataclass(frozen=True)
class Broken:
    name: str
    path: Path
    error: YardError
