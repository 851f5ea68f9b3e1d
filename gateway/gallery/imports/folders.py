"""The models in a folder that is laid out as a Hugging Face repository."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from backends.convert import support
from gateway.catalog.watch import read_small
from gateway.catalog.weights.gguf import plain_stem, split_parts
from gateway.errors import YardError
from gateway.gallery.imports.source import Importable
from gateway.gallery.resolve import gguf_choice


def models_in(folder: Path, store: str, repository: str) -> Iterator[Importable]:
    """Each GGUF model as `repository:QUANTISATION`; or, if there is none, the safetensors."""
    stem = repository.rpartition("/")[2].lower().removesuffix("gguf").rstrip("-_.") or "model"
    # Large models have a subfolder for each quantisation.
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    names = sorted(str(path.relative_to(folder)) for path in paths)
    tags = {name: gguf_choice.quantization(name) for name in gguf_choice.models(names)}
    counts = Counter(tags.values())
    for name, tag in tags.items():
        if tag and counts[tag] == 1:
            source = Importable(store, f"{repository}:{tag.upper()}", f"{stem}-{tag}")
        else:
            source = Importable(store, f"{repository}:{Path(name).name}", plain_stem(Path(name)).lower())
        source.weights = split_parts(folder / name)
        if projector := gguf_choice.projector(names, name):
            source.companions["mmproj"] = [folder / projector]
        yield source
    if not tags and support.is_checkpoint(names):
        source = Importable(store, repository, stem, checkpoint=folder)
        if reason := support.refusal(checkpoint_config(folder)):
            remedy = "Pull a ready-made GGUF of this model instead, as owner/repo:Q4_K_M"
            source.failure = YardError(
                "invalid_request", f"{repository} cannot be converted. {reason}", remedy
            )
        yield source


def checkpoint_config(folder: Path) -> dict[str, Any]:
    with suppress(YardError, ValueError, TypeError, RecursionError):
        return dict(json.loads(read_small(folder / "config.json")))
    return {}
