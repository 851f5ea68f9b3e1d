"""What a config leaves out: taken from the server's settings, the weights' header, or our own defaults."""

from typing import Final

from backends.llama.cache_costs import CacheCosts
from backends.markers import DEFAULT_BATCH, DEFAULT_CONTEXT
from backends.protocol import worker_pb2 as pb
from backends.sequences import default_parallel
from gateway import machine
from gateway.catalog.backends import Backend
from gateway.catalog.config.keys import KEYS
from gateway.catalog.config.parser import ParsedConfig
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import GgufFacts
from gateway.settings import Settings

DEFAULT: Final = "default"
HEADER: Final = "GGUF header"
CPU_QUOTA: Final = "CPU quota"
# A coding agent's first prompt alone takes a third of this.
MIN_DEFAULT_CONTEXT: Final = 32768
# An encoder computes an input in one step, whose buffers grow with the square of the context.
_MAX_EMBEDDING_CONTEXT: Final = 8192
# LocalAI's defaults, each with the name under which a GGUF header may recommend another.
_SAMPLING: Final = {
    "parameters.temperature": (0.9, "temp"),
    "parameters.top_p": (0.95, "top_p"),
    "parameters.top_k": (40, "top_k"),
    "parameters.min_p": (0.0, "min_p"),
}


def fill(parsed: ParsedConfig, backend: Backend, facts: GgufFacts | None, settings: Settings) -> None:
    parsed.default("threads", settings.threads or None, "THREADS")
    if "threads" not in parsed.values:
        parsed.default("threads", machine.cpu_threads(), CPU_QUOTA)
    parsed.default("keep_alive", settings.keep_alive_s, "KEEP_ALIVE")
    parsed.default("replicas", 1, DEFAULT)
    parsed.default("parallel", _parallel(backend, facts), DEFAULT)
    if backend.http:
        # The server's own defaults apply to whatever the config leaves out.
        limit_sampling(parsed)
    elif backend.name == "llama" or not backend.is_built_in:
        _fill_task(parsed, backend, facts)
        _fill_context(parsed, facts, settings)
        _fill_sampling(parsed, facts)
        parsed.default("parameters.batch", DEFAULT_BATCH, DEFAULT)
        parsed.default("overflow", "error", DEFAULT)


def cache_costs(facts: GgufFacts | None, llama: pb.LlamaSpec) -> CacheCosts:
    if facts is None or facts.is_encoder:
        return CacheCosts()
    return CacheCosts.of(facts.architecture, facts.metadata, llama)


def _parallel(backend: Backend, facts: GgufFacts | None) -> int:
    if backend.name == "llama":
        return default_parallel(cache_costs(facts, pb.LlamaSpec()).sequence_bytes)
    return 1 if backend.is_built_in else 8


def _fill_task(parsed: ParsedConfig, backend: Backend, facts: GgufFacts | None) -> None:
    if backend.implies:
        parsed.default(backend.implies, True, parsed.place("backend"))
    usecases = set(parsed.values.get("known_usecases", ()))
    if "rerank" in usecases:
        parsed.default("reranking", True, parsed.place("known_usecases"))
    elif usecases == {"embeddings"}:
        parsed.default("embeddings", True, parsed.place("known_usecases"))
    if facts and formats.is_reranker(facts):
        parsed.default("reranking", True, HEADER)
    elif facts and formats.is_embedder(facts) and not parsed.values.get("reranking"):
        parsed.default("embeddings", True, HEADER)


def max_context(parsed: ParsedConfig, facts: GgufFacts | None) -> int:
    """The most that a default context may grow to, if the memory allows."""
    values = parsed.values
    limit = (facts.number("context_length") if facts else 0) or DEFAULT_CONTEXT
    if values.get("reranking") or (values.get("embeddings") and (not facts or formats.is_embedder(facts))):
        limit = min(limit, _MAX_EMBEDDING_CONTEXT)
    return min(limit, int(values.get("kv_pool", limit)))


def _fill_context(parsed: ParsedConfig, facts: GgufFacts | None, settings: Settings) -> None:
    values, trained = parsed.values, facts.number("context_length") if facts else 0
    pool = values.get("kv_pool", 0)
    parsed.default("context_size", settings.context_size or None, "CONTEXT_SIZE")
    context = min(max_context(parsed, facts), MIN_DEFAULT_CONTEXT)
    parsed.default("context_size", context, HEADER if trained else DEFAULT)
    if values["context_size"] < 0:
        values["context_size"] = trained or DEFAULT_CONTEXT
    # A table of learned positions has no row past its end, and reading one crashes llama.cpp.
    if facts and "position_embd" in facts.tensor_groups and 0 < trained < values["context_size"]:
        parsed.adjust("context_size", trained, "the model has no more positions")
    if 0 < pool < values["context_size"]:
        cause = f"{pool} tokens cannot hold one context of {values['context_size']}"
        parsed.reject("kv_pool", cause, "Raise kv_pool, or lower context_size")


def _fill_sampling(parsed: ParsedConfig, facts: GgufFacts | None) -> None:
    for key, (value, header_name) in _SAMPLING.items():
        recommended = facts.metadata.get(f"general.sampling.{header_name}") if facts else None
        if isinstance(recommended, int | float):
            try:
                parsed.default(key, KEYS[key].parse(round(recommended, 6)), HEADER)
            except ValueError:
                parsed.notes.append(f"{parsed.where}: the header's {header_name} is out of range")
        parsed.default(key, value, DEFAULT)
    limit_sampling(parsed)


def limit_sampling(parsed: ParsedConfig) -> None:
    for key in ("parameters.top_p", "parameters.typical_p"):
        if parsed.values.get(key, 0) > 1:
            parsed.adjust(key, 1.0, "a probability is at most 1")
    if (top_k := parsed.values.get("parameters.top_k")) is None:
        return
    # LocalAI takes a fraction here, and its own examples have one. Below 1 means no limit.
    if top_k % 1:
        parsed.adjust("parameters.top_k", max(int(top_k), 0), "it counts tokens")
    parsed.values["parameters.top_k"] = max(int(top_k), 0)
