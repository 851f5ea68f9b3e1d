"""The memory that a worker will hold, from its weights' header and its settings."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from backends.llama import drafting
from backends.llama.cache_costs import CacheCosts
from backends.llama.options import batch_limit, only_encodes, switched_on
from backends.protocol import worker_pb2 as pb
from backends.sequences import CELL_STEP, output_rows, sequence_ids, ubatch_tokens, window_cells
from gateway.catalog import Model
from gateway.catalog.weights.formats import facts_of
from gateway.catalog.weights.gguf import FILE_TYPES, GgufFacts

MIB = 1024**2
# Python, gRPC and the backend's libraries.
PROCESS_BYTES, CODEC_BYTES = 62 * MIB, 28 * MIB
# The tokenizer's tables, for each entry of the vocabulary.
VOCABULARY_ENTRY_BYTES, UNIGRAM_ENTRY_BYTES = 300, 500
# Where the kernel maps files in large pages, each layer's norms keep a little over 1 MiB of the originals of
# repacked weights resident; elsewhere, next to none. This figure is near enough to both.
REPACKED_LAYER_BYTES = 3 * MIB // 4
_REPACKED_TYPES = ("Q4_0", "Q4_K_S", "Q4_K_M", "IQ4_NL", "MXFP4_MOE")
POOL_STEP = CELL_STEP


@dataclass(frozen=True, slots=True)
class Estimate:
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    process_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes + self.process_bytes


@dataclass(frozen=True)
class Shape:
    """The dimensions of a network, as its GGUF header gives them."""

    architecture: str
    metadata: Mapping[str, Any]
    vocab_size: int
    is_encoder: bool

    @classmethod
    def of(cls, facts: GgufFacts) -> Self:
        return cls(facts.architecture, facts.metadata, facts.vocab_size, facts.is_encoder)

    def number(self, key: str, default: float = 0) -> float:
        """A value that varies by layer is a list; its mean is used."""
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if isinstance(value, list | tuple):
            numbers = [item for item in value if isinstance(item, int | float)]
            value = sum(numbers) / len(numbers) if numbers else default
        return _plain(value, default)

    def cache_costs(self, llama: pb.LlamaSpec) -> CacheCosts:
        return CacheCosts() if self.is_encoder else CacheCosts.of(self.architecture, self.metadata, llama)

    def kv_bytes_per_token(self, llama: pb.LlamaSpec) -> float:
        """The most that one more cell of the pool takes."""
        costs = self.cache_costs(llama)
        return costs.token_bytes + costs.window_token_bytes

    def compute_bytes(self, spec: pb.ModelSpec, pool: int, ids: int) -> float:
        """What llama.cpp reserves for one step: activations, the attention mask, and rows of logits."""
        llama, heads = spec.llama, self.number("attention.head_count")
        width = 4 * self.number("embedding_length") + 3 * self.number("feed_forward_length")
        logits = 4 * self.vocab_size * output_rows(ids)
        flash = llama.flash_attention or not llama.HasField("flash_attention")
        if self.is_encoder:
            tokens = llama.context_size
            return logits + tokens * (3 * width + (2 if flash else 4 * heads) * tokens)
        tokens = ubatch_tokens(batch_limit(spec), ids, bool(llama.mmproj))
        activations = 4 * tokens * width
        attention = tokens * pool * (2 if flash else 4 + 4 * heads) if heads else 0
        # The logits are computed in the buffer that the layers used, and then copied out.
        return attention + max(activations, logits + activations / 2) + logits

    def repacking_bytes(self, llama: pb.LlamaSpec) -> int:
        """On a CPU, llama.cpp copies 4-bit weights out of the mapped file into a faster layout."""
        repacked = FILE_TYPES.get(int(_plain(self.metadata.get("general.file_type")))) in _REPACKED_TYPES
        repacked &= switched_on(llama, "repack")
        return int(self.number("block_count") * REPACKED_LAYER_BYTES) if repacked and is_mapped(llama) else 0

    @property
    def tokenizer_bytes(self) -> int:
        is_unigram = self.metadata.get("tokenizer.ggml.model") == "t5"
        return self.vocab_size * (UNIGRAM_ENTRY_BYTES if is_unigram else VOCABULARY_ENTRY_BYTES)


def is_mapped(llama: pb.LlamaSpec) -> bool:
    return llama.mmap or not llama.HasField("mmap")


def shape_of(model: Model) -> Shape | None:
    return Shape.of(model.facts) if model.facts and model.backend == "llama" else None


def weights_bytes(model: Model) -> int:
    total = 0
    for path in set(model.files):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def estimate(shape: Shape | None, weights: int, spec: pb.ModelSpec) -> Estimate:
    if shape is None:
        return _from_size_alone(weights, spec.backend)
    llama = spec.llama
    context, pool = _padded(llama.context_size), _padded(max(llama.kv_pool, llama.context_size))
    costs = shape.cache_costs(llama)
    ids = sequence_ids(spec.parallel, stateful=costs.sequence_bytes > 0)
    step = ubatch_tokens(batch_limit(spec), ids, bool(llama.mmproj))
    kv = costs.total_bytes(pool, window_cells(pool, costs.window, ids, step), ids)
    compute = shape.compute_bytes(spec, pool, ids)
    if (llama.embeddings or llama.reranking) and not shape.is_encoder:
        # It embeds in a context of its own, which is its only one unless it also writes text.
        if only_encodes(llama, shape.number("pooling_type")):
            kv = compute = 0
        kv += context * shape.kv_bytes_per_token(llama)
        compute += shape.compute_bytes(spec, context, ids)
    kv += _speculation_bytes(shape, spec, ids)
    process = PROCESS_BYTES + shape.tokenizer_bytes + shape.repacking_bytes(llama)
    return Estimate(weights, int(kv), int(compute), process)


def _speculation_bytes(shape: Shape, spec: pb.ModelSpec, ids: int) -> float:
    """Snapshots of a recurrent state, and the cache of an MTP head or a draft model."""
    llama = spec.llama
    costs = shape.cache_costs(llama)
    mtp = drafting.uses_mtp(spec, shape.architecture, int(shape.number("nextn_predict_layers")))
    snapshots = drafting.snapshots(spec, shape.architecture, ids, mtp=mtp)
    if not drafting.speculates(spec) or (costs.state_bytes and not snapshots):
        return 0
    total: float = ids * snapshots * costs.state_bytes
    if mtp:
        total += _padded(drafting.mtp_cells(llama.context_size)) * costs.mtp_token_bytes
    if llama.draft_model and (facts := facts_of(Path(llama.draft_model))):
        cells = _padded(llama.context_size)
        total += Shape.of(facts).cache_costs(pb.LlamaSpec()).total_bytes(cells, cells, states=2)
    return total


def _from_size_alone(weights: int, backend: str) -> Estimate:
    """Other backends have no header to estimate from, so these figures are fitted to measurements."""
    # Whisper's buffers grow with the width of the network, and its weights with the square of that.
    compute = int(7.5 * math.sqrt(weights * MIB)) if backend == "whisper" else weights // 2
    codecs = CODEC_BYTES if backend in ("whisper", "piper", "diffusion") else 0
    return Estimate(weights, 0, compute, PROCESS_BYTES + codecs)


def _plain(value: object, default: float = 0) -> float:
    return value if isinstance(value, int | float) and 0 <= value < 2**32 else default


def _padded(tokens: int) -> int:
    return -(-tokens // POOL_STEP) * POOL_STEP
