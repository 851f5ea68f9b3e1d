"""The config of a model that an OpenAI-compatible server runs, which has its own weights and template."""

from pathlib import Path
from typing import Final

from backends.markers import MODEL_PLACEHOLDER
from backends.protocol import worker_pb2 as pb
from gateway.catalog.backends import Backend
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.locations import Locator
from gateway.catalog.config.parser import ParsedConfig
from gateway.settings import Settings

_USED_KEYS: Final = frozenset(
    (
        *("name", "description", "backend", "parameters.model", "download_files", "aliases", "disabled"),
        *("parallel", "keep_alive", "pinned", "replicas", "gpu_required", "context_size", "prompt_cache_all"),
        *("known_usecases", "embeddings", "reranking", "system_prompt", "reasoning_effort"),
        *("reasoning_budget", "reasoning.disable", "reasoning.disable_reasoning"),
        *(key for key, row in KEYS.items() if row.target.startswith("sampling.")),
    )
)
_CHAT: Final = ("chat", "completion", "tools", "thinking")
# By the words of `known_usecases`.
_ABILITIES: Final = {
    "chat": _CHAT,
    "vision": (*_CHAT, "vision"),
    "completion": ("completion",),
    "embeddings": ("embeddings",),
    "rerank": ("rerank",),
}
_JINJA_KEY: Final = "template.use_tokenizer_template"


def weights(locator: Locator, backend: Backend, name: str) -> Path | None:
    """`parameters.model` is the server's own name for the model, unless a program is given it to load."""
    parsed = locator.parsed
    parsed.default("parameters.model", parsed.values.get("name", name), "name")
    if not (backend.http and any(MODEL_PLACEHOLDER in word for word in backend.http.command)):
        return None
    model = parsed.values["parameters.model"]
    if model.startswith("-"):
        parsed.reject("parameters.model", "the program would read it as an option", "Name a model")
    elif locator.confined and not model.lower().endswith(".gguf"):
        cause = f"the program of {backend.name!r} might download and run whatever it names"
        parsed.reject("parameters.model", cause, "Name a GGUF file, or write the model's config yourself")
    return locator.weights(backend)


def ignore_unused_keys(parsed: ParsedConfig, backend: Backend) -> None:
    for key in parsed.values.keys() - _USED_KEYS:
        if not (key == _JINJA_KEY and parsed.values[key]):
            parsed.ignore(key, f"the server of the backend {backend.name!r} has its own settings")
    parsed.default(_JINJA_KEY, True, parsed.place("backend"))
    if parsed.values.get("context_size", 0) < 0:
        del parsed.values["context_size"]


def add_server(spec: pb.ModelSpec, backend: Backend, settings: Settings) -> None:
    assert backend.http
    spec.http.url, spec.http.key = backend.http.url, settings.external_http_keys.get(backend.name, "")
    spec.http.command.extend(backend.http.command)
    spec.http.stall_timeout_s, spec.http.queue_timeout_s = settings.stall_timeout_s, settings.queue_timeout_s


def abilities(parsed: ParsedConfig) -> frozenset[str]:
    """A server does not say what a model is for, so it is offered for everything unless the config says."""
    values = parsed.values
    uses = set(values.get("known_usecases", ())) & _ABILITIES.keys()
    switches = {"embeddings": values.get("embeddings"), "rerank": values.get("reranking")}
    uses |= {use for use, is_on in switches.items() if is_on}
    uses = uses or {use for use in _ABILITIES if switches.get(use) is not False}
    return frozenset(("tokenize", *(ability for use in uses for ability in _ABILITIES[use])))
