"""A one-layer Llama with seeded weights, and its logits as numpy computes them."""

import ctypes
from pathlib import Path
from typing import Final

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, dequantize, quant_shape_to_byte_shape
from numpy.typing import NDArray

from backends.llama.native import library

Floats = NDArray[np.float32]

# AMX and the repacked layouts take a matrix only if it has a multiple of 32 rows, each of whole k-quant
# blocks (256 weights).
WIDTH, INNER, VOCABULARY, HEADS = 256, 512, 256, 4
CONTEXT_SIZE = 256
_HEAD_SIZE = WIDTH // HEADS
_EPSILON, _ROPE_BASE = 1e-5, 10000.0
_MATRICES: Final = {
    "token_embd": (VOCABULARY, WIDTH),
    **{f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")},
    "blk.0.ffn_gate": (INNER, WIDTH),
    "blk.0.ffn_up": (INNER, WIDTH),
    "blk.0.ffn_down": (WIDTH, INNER),
    "output": (VOCABULARY, WIDTH),
}


def write(path: Path, kind: GGMLQuantizationType) -> dict[str, Floats]:
    """Write it with every matrix in `kind`. Returns the values that those matrices stand for."""
    writer = GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT_SIZE)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(_EPSILON)
    writer.add_rope_freq_base(_ROPE_BASE)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    random, weights = np.random.default_rng(0), {}
    for name, shape in _MATRICES.items():
        blocks = _quantize(random.normal(0, shape[1] ** -0.5, shape).astype(np.float32), kind)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        weights[name.removeprefix("blk.0.")] = dequantize(blocks, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def _quantize(values: Floats, kind: GGMLQuantizationType) -> NDArray[np.uint8]:
    """gguf's own quantizer has no k-quants."""
    blocks = np.empty(quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    arguments = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
    quantize = library.bind("ggml_quantize_chunk", ctypes.c_size_t, *arguments)
    quantize(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None)
    return blocks


def logits(weights: dict[str, Floats], tokens: list[int]) -> Floats:
    """One row for each token. None of ggml takes part."""

    def layer(name: str, inputs: Floats) -> Floats:
        return inputs @ weights[name].T

    state = weights["token_embd"][tokens]
    queries, keys, values = (
        layer(f"attn_{name}", _norm(state)).reshape(-1, HEADS, _HEAD_SIZE).swapaxes(0, 1) for name in "qkv"
    )
    scores = _rope(queries) @ _rope(keys).swapaxes(1, 2) / _HEAD_SIZE**0.5
    shares = np.tril(np.exp(scores))
    attended = shares / shares.sum(-1, keepdims=True) @ values
    state = state + layer("attn_output", attended.swapaxes(0, 1).reshape(-1, WIDTH))
    gate, up = layer("ffn_gate", _norm(state)), layer("ffn_up", _norm(state))
    state = state + layer("ffn_down", gate / (1 + np.exp(-gate)) * up)
    return layer("output", _norm(state))


def _norm(rows: Floats) -> Floats:
    return np.asarray(rows / np.sqrt(np.mean(rows**2, axis=-1, keepdims=True) + _EPSILON))


def _rope(heads: Floats) -> Floats:
    """Turn each pair of neighbours, as a complex number, by an angle that grows with the position."""
    angles = np.outer(np.arange(heads.shape[1]), _ROPE_BASE ** -(np.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE))
    turned = np.ascontiguousarray(heads).view(np.complex64) * np.exp(1j * angles)
    return np.asarray(turned.astype(np.complex64).view(np.float32))
