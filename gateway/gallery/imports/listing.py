"""What can be imported, as the command and the API show it."""

import os
from collections import Counter
from contextlib import suppress
from typing import Any

from gateway.catalog.config import files
from gateway.gallery.imports import stores
from gateway.gallery.imports.source import Importable
from gateway.gallery.install.manifest import Records
from gateway.gallery.install.texts import config_name
from gateway.settings import Settings


def describe(found: stores.Found, settings: Settings) -> list[dict[str, Any]]:
    """It reads the header of each model."""
    imported: dict[str, str] = {}
    for record in Records(settings.models_path).models():
        if os.path.isfile(path := settings.models_path / config_name(record.name)):
            name = next(iter(files.read_config_file(path).names), record.name)
            imported |= dict.fromkeys(record.requests, name)
    return [
        {
            "id": source.id,
            "name": source.name,
            "store": source.store,
            "model": imported.get(source.digest, source.model_name),
            "imported": source.digest in imported,
            "size_bytes": _size_bytes(source),
            "needs_conversion": source.checkpoint is not None,
            "problem": str(problem) if (problem := source.problem()) else None,
        }
        for source in found.models
    ]


def hint() -> str:
    """A sentence for an empty list of models, or "". It reads no weights."""
    counts = Counter(source.store for source in stores.find().models if not source.failure)
    places = ", ".join(f"{count} in {stores.TITLES[store]}" for store, count in counts.items())
    return places and f"There are models on this machine already ({places}): see `llamayard import`."


def _size_bytes(source: Importable) -> int:
    total = 0
    for path in source.files:
        with suppress(OSError):
            total += path.stat().st_size
    return total
