"""Embeddings and reranking: one pass over each input, with many inputs in a step."""

from backends.llama.encoder.service import Encoder

__all__ = ["Encoder"]
