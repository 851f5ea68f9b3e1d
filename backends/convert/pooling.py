"""How a sentence-transformers model turns its token vectors into one vector or score."""

from pathlib import PurePosixPath
from typing import Final

from gguf import PoolingType

from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.snapshot import Snapshot

_MODES: Final = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def declared_pooling(snapshot: Snapshot) -> PoolingType | None:
    """None if the folder is not a sentence-transformers model."""
    pooling = None
    for module in snapshot.json("modules.json") if snapshot.has("modules.json") else ():
        name = module["type"].rpartition(".")[2]
        if name == "Pooling":
            pooling = _read_mode(snapshot, f"{PurePosixPath(module['path']).name}/config.json")
        elif name not in ("Transformer", "Normalize"):
            raise ConversionError(
                f"modules.json has a {name} stage, which llama.cpp would skip, giving other vectors",
                USE_A_GGUF,
            )
    return pooling


def squashes_scores(snapshot: Snapshot) -> bool:
    """A CrossEncoder puts its score through a sigmoid, unless its files name another activation."""
    config = snapshot.config
    activation = (
        snapshot.settings("config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return str(activation or "Sigmoid").endswith("Sigmoid")


def _read_mode(snapshot: Snapshot, name: str) -> PoolingType:
    settings = snapshot.settings(name)
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "_mode_" in key and on]
    mode = str(settings.get("pooling_mode") or "+".join(flags))
    if mode not in _MODES:
        raise ConversionError(
            f"{snapshot.folder / name} asks for pooling by {mode!r}; llama.cpp has mean, cls and lasttoken",
            USE_A_GGUF,
        )
    return _MODES[mode]
