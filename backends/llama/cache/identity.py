"""A hash of everything that saved KV state depends on, besides its tokens."""

import hashlib
import os
from pathlib import Path

from backends.llama.native import library
from backends.llama.native.context import ROPE_FIELDS, Context
from backends.llama.native.model import shards
from backends.llama.options import switched_on
from backends.protocol import worker_pb2 as pb

_SAMPLES, _SAMPLE_BYTES = 32, 4096
_FIELDS = (*ROPE_FIELDS, "rope_scaling", "cache_type_k", "cache_type_v", "overrides")


def identity(spec: pb.ModelSpec, context: Context) -> bytes:
    settings, model = spec.llama, context.model
    # LongRoPE models choose their frequencies by the size of the pool.
    short_context = int(model.metadata(f"{model.architecture}.rope.scaling.original_context_length") or 0)
    if model.metadata(f"{model.architecture}.rope.scaling.type") == "yarn":
        # YaRN has that key too, but its state holds for a pool of any size.
        short_context = 0
    facts = (
        library.BINDINGS_VERSION,
        library.version(),
        [_fingerprint(path) for path in shards(spec.weights)],
        [(_fingerprint(adapter.path), adapter.scale) for adapter in settings.adapters],
        settings.mmproj and _fingerprint(settings.mmproj),
        [(field.name, str(value)) for field, value in settings.ListFields() if field.name in _FIELDS],
        context.flash_attention,
        context.cells > short_context,
        # Other kernels round differently, and state that a faulty kernel saved must not be reused.
        *(() if switched_on(settings, "repack") else ("no repack",)),
        *(() if switched_on(settings, "attention_kernel") else ("no attention kernel",)),
    )
    return hashlib.sha256(repr(facts).encode()).digest()[:16]


def _fingerprint(path: str) -> str:
    """Hash the size, the date and some samples. Hashing the whole file would cost more than it saves."""
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        for index in range(_SAMPLES):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * index // _SAMPLES))
    return digest.hexdigest()
