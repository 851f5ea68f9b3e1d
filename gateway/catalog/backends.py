"""Backend names, LocalAI's included, and the worker that each stands for."""

import re
from dataclasses import dataclass, replace
from typing import Final

from gateway.errors import YardError
from gateway.settings import Settings
from gateway.settings.http_backends import HttpTarget

_TEXT: Final = frozenset(("chat", "completion", "tokenize"))
EVERY_ABILITY: Final = _TEXT | {
    *("tools", "thinking", "vision", "infill", "embeddings", "rerank", "transcription", "speech", "image")
}


@dataclass(frozen=True)
class Backend:
    name: str
    entry: str
    abilities: frozenset[str]
    # The pip extra that installs its library.
    extra: str = ""
    # Built-in backends load a file. The operator's own get the whole config and decide for themselves.
    is_built_in: bool = True
    external_target: str = ""
    http: HttpTarget | None = None
    # The config key that this name switches on.
    implies: str = ""
    # Its `parameters.model` may name a Hugging Face repository; this is the default owner.
    hub_owner: str = ""
    # The architecture that this name stood for in 2023, if llama.cpp no longer runs it.
    dropped: str = ""


_LLAMA: Final = Backend("llama", "backends.llama.backend:LlamaBackend", _TEXT)
BUILT_IN: Final = {
    "llama": _LLAMA,
    "whisper": Backend("whisper", "backends.whisper:WhisperBackend", frozenset(["transcription"]), "audio"),
    "piper": Backend("piper", "backends.piper:PiperBackend", frozenset(["speech"]), "speech"),
    "diffusion": Backend("diffusion", "backends.diffusion:DiffusionBackend", frozenset(["image"]), "image"),
}
_LLAMA_NAMES: Final = (
    *("llama-cpp", "llama.cpp", "llamacpp", "go-llama", "llama-stable", "llama-ggml"),
    *("ik-llama-cpp", "ik-llama", "turboquant", "bonsai"),
    *("gpt4all", "gpt4all-llama", "gpt4all-mpt", "gpt2", "gptneox", "dolly", "mpt"),
    *("replit", "starcoder", "bloomz", "falcon", "falcon-ggml"),
)
# LocalAI installs a backend once for each kind of hardware, and a config may name that build.
_BUILD: Final = re.compile(
    r"^(cpu|cuda1\d|rocm|vulkan|metal|intel-sycl-f(16|32)|nvidia-l4t-arm64)-|-(development|avx\d*|fallback)$"
)
_SENTENCES: Final = replace(_LLAMA, implies="embeddings", hub_owner="sentence-transformers")
NAMES: Final = {
    **BUILT_IN,
    **dict.fromkeys(_LLAMA_NAMES, _LLAMA),
    **dict.fromkeys(("gptj", "gpt4all-j"), replace(_LLAMA, dropped="GPT-J")),
    "rwkv": replace(_LLAMA, dropped="RWKV 4"),
    "bert-embeddings": replace(_LLAMA, implies="embeddings"),
    "sentencetransformers": _SENTENCES,
    "huggingface-embeddings": _SENTENCES,
    "rerankers": replace(_LLAMA, implies="reranking", hub_owner="cross-encoder"),
    "stablediffusion": BUILT_IN["diffusion"],
    "stablediffusion-ggml": BUILT_IN["diffusion"],
}


def resolve(name: str, settings: Settings) -> Backend:
    """The backend called `name`, the operator's own first. Raises YardError if there is none."""
    name = name.strip().lower()
    if entry := settings.python_backends.get(name):
        return Backend(name, entry, EVERY_ABILITY, is_built_in=False)
    if target := settings.external_grpc_backends.get(name):
        entry = "backends.external:ExternalBackend"
        return Backend(name, entry, EVERY_ABILITY, is_built_in=False, external_target=target)
    if http := settings.external_http_backends.get(name):
        entry = "backends.external.http:HttpBackend"
        return Backend(name, entry, EVERY_ABILITY, is_built_in=False, http=http)
    if backend := NAMES.get(_BUILD.sub("", name.replace("_", "-"))):
        return backend
    raise YardError(
        "model_config_invalid",
        f"The backend {name[:80]!r} is not supported",
        f"Use one of {', '.join(available(settings))}, or add it to EXTERNAL_GRPC_BACKENDS or "
        "EXTERNAL_HTTP_BACKENDS",
    )


def available(settings: Settings) -> list[str]:
    external = [*settings.external_grpc_backends, *settings.external_http_backends]
    return list(dict.fromkeys([*BUILT_IN, *settings.python_backends, *external]))
