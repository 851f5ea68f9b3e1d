"""Reads the settings that a config gives as words."""

from collections.abc import Mapping

from backends.errors import WorkerError
from backends.markers import DEFAULT_BATCH
from backends.protocol import worker_pb2 as pb


def choose(key: str, word: str, choices: Mapping[str, int]) -> int:
    if word.lower() not in choices:
        raise WorkerError(
            "model_load_failed", f"{key} cannot be {word!r}", f"Use one of {', '.join(choices)}"
        )
    return choices[word.lower()]


def count_option(spec: pb.ModelSpec, name: str, default: int) -> int:
    """A positive whole number from the `options` list."""
    text = spec.options.get(name, str(default)).strip()
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise WorkerError(
            "model_load_failed", f"The option {name} cannot be {text!r}", "Give a positive number"
        )
    return int(text)


def batch_limit(spec: pb.ModelSpec) -> int:
    """The most tokens that the config allows in one step."""
    return min(spec.llama.batch or DEFAULT_BATCH, count_option(spec, "n_ubatch", DEFAULT_BATCH))


def switched_on(settings: pb.LlamaSpec, name: str) -> bool:
    """Optimisations such as `prefix_cache` are on unless the config switches them off."""
    return not settings.HasField(name) or bool(getattr(settings, name))  # type: ignore[arg-type]


def only_encodes(settings: pb.LlamaSpec, pooling_type: float) -> bool:
    """Weights that name a pooling were trained to embed. Neither they nor a reranker are asked for text."""
    return settings.reranking or (settings.embeddings and bool(pooling_type))
