"""What model listings say about a model's files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from gateway.catalog import Model


def _stats(*paths: Path | None) -> Iterator[os.stat_result]:
    for path in filter(None, paths):
        # A config may name weights that are yet to be downloaded.
        with suppress(OSError):
            yield path.stat()


def modified_s(model: Model) -> float:
    paths = (model.path, model.weights, model.preset.path if model.preset else None)
    return max((stat.st_mtime for stat in _stats(*paths)), default=0.0)


def size_bytes(model: Model) -> int:
    return sum(stat.st_size for stat in _stats(*model.files))


def timestamp(epoch_s: float) -> str:
    """RFC 3339, with a zone."""
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def chat_template(model: Model) -> str:
    """The config's own template for chats, or else the one in the weights."""
    prompt = model.spec.prompt
    uses_jinja = prompt.use_tokenizer_template or "chat" not in prompt.templates
    own = prompt.jinja.source if uses_jinja else prompt.templates["chat"].source
    return own or str(model.facts.metadata.get("tokenizer.chat_template", "") if model.facts else "")
