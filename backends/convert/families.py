"""Each model family's settings and tensors, in llama.cpp's terms."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType, get_tensor_name_map

from backends.convert import support
from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.snapshot import Snapshot
from backends.convert.support import Config
from backends.convert.tensors import Floats, Tensor, in_memory

Tensors = dict[str, Tensor]
_T = TypeVar("_T")

_MAX_LAYERS: Final = 512


@dataclass(frozen=True, slots=True)
class Network:
    header: GGUFWriter
    tensors: Tensors
    context_size: int


def rename(tensors: Mapping[str, _T], architecture: MODEL_ARCH, layers: int) -> dict[str, _T]:
    """Give tensors their GGUF names. One that has no place is an error, never dropped."""
    names = get_tensor_name_map(architecture, min(layers, _MAX_LAYERS))
    renamed = {}
    for name, tensor in tensors.items():
        if (new_name := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise ConversionError(
                f"{name} has no place in a {MODEL_ARCH_NAMES[architecture]} model of {layers} layers",
                USE_A_GGUF,
            )
        renamed[new_name] = tensor
    return renamed


def _start(
    architecture: MODEL_ARCH, layers: int, width: int, inner: int, heads: int, context: int
) -> GGUFWriter:
    header = GGUFWriter(None, MODEL_ARCH_NAMES[architecture])
    header.add_block_count(layers)
    header.add_context_length(context)
    header.add_embedding_length(width)
    header.add_feed_forward_length(inner)
    header.add_head_count(heads)
    return header


def _rotary_decoder(snapshot: Snapshot, weights: Tensors, architecture: MODEL_ARCH) -> Network:
    config = support.text_config(snapshot.config)
    layers = snapshot.number(config, "num_hidden_layers", default=32)
    width = snapshot.number(config, "hidden_size", default=4096)
    inner = snapshot.number(config, "intermediate_size", default=11008)
    heads = snapshot.number(config, "num_attention_heads", default=32)
    kv_heads = snapshot.number(config, "num_key_value_heads", default=heads)
    head_size = snapshot.number(config, "head_dim", default=width // heads)
    context = snapshot.number(config, "max_position_embeddings", default=2048)
    header = _start(architecture, layers, width, inner, heads, context)
    header.add_head_count_kv(kv_heads)
    header.add_key_length(head_size)
    header.add_value_length(head_size)
    header.add_rope_dimension_count(head_size)
    header.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))

    # An embedding checkpoint is saved without the outer `model.`.
    full = {n if n.startswith(("model.", "lm_head.")) else f"model.{n}": t for n, t in weights.items()}
    tensors = rename(full, architecture, layers)
    if architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.SMOLLM3):
        for name, tensor in tensors.items():
            if ".attn_q." in name or ".attn_k." in name:
                tensors[name] = tensor.changed(lambda values: _pair_up(values, head_size))
    return Network(
        header, tensors | _describe_rope(header, support.rope_settings(config), head_size), context
    )


def _pair_up(values: Floats, head_size: int) -> Floats:
    """transformers rotates a head's two halves together; llama.cpp's Llama rotates neighbouring rows."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _describe_rope(header: GGUFWriter, rope: Config, head_size: int) -> Tensors:
    header.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] == "llama3":
        return {"rope_freqs.weight": in_memory(_llama3_divisors(rope, head_size))}
    if rope["rope_type"] in ("linear", "yarn"):
        header.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        header.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        if original := rope.get("original_max_position_embeddings"):
            header.add_rope_scaling_orig_ctx_len(int(original))
        if rope.get("beta_fast"):
            header.add_rope_scaling_yarn_beta_fast(float(rope["beta_fast"]))
        if rope.get("beta_slow"):
            header.add_rope_scaling_yarn_beta_slow(float(rope["beta_slow"]))
        if rope.get("attention_factor"):
            # llama.cpp multiplies by YaRN's usual factor itself; transformers puts this one in its place.
            usual = 0.1 * math.log(float(rope["factor"])) + 1
            header.add_rope_scaling_attn_factors(float(rope["attention_factor"]) / usual)
    return {}


def _llama3_divisors(rope: Config, head_size: int) -> Floats:
    """Slow rotations are stretched by `factor`, fast ones are kept, and those between are blended."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope.get("original_max_position_embeddings", 8192) * frequencies / (2 * math.pi)
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.get("factor", 8.0)), np.float32)


def _gpt2(snapshot: Snapshot, weights: Tensors, architecture: MODEL_ARCH) -> Network:
    config = snapshot.config
    layers, width = snapshot.number(config, "n_layer"), snapshot.number(config, "n_embd")
    inner = snapshot.number(config, "n_inner", default=4 * width)
    context = snapshot.number(config, "n_positions", "n_ctx")
    header = _start(architecture, layers, width, inner, snapshot.number(config, "n_head"), context)
    header.add_layer_norm_eps(float(config.get("layer_norm_epsilon", 1e-5)))
    tensors = rename({n.removeprefix("transformer."): t for n, t in weights.items()}, architecture, layers)
    for name, tensor in tensors.items():
        # GPT-2 stores its layers as Conv1D, which is a transposed Linear.
        if name.startswith("blk.") and len(tensor.shape) == 2:
            tensors[name] = tensor.changed(np.transpose, tensor.shape[::-1])
    return Network(header, tensors, context)


def _bert(snapshot: Snapshot, weights: Tensors, architecture: MODEL_ARCH) -> Network:
    config = snapshot.config
    layers = snapshot.number(config, "num_hidden_layers", "n_layers")
    width = snapshot.number(config, "hidden_size", "dim")
    inner = snapshot.number(config, "intermediate_size", "hidden_dim")
    heads = snapshot.number(config, "num_attention_heads", "n_heads")
    # RoBERTa counts positions from just after its padding id.
    skipped = int(config.get("pad_token_id", 1)) + 1 if "roberta" in config["model_type"] else 0
    context = snapshot.number(config, "max_position_embeddings") - skipped
    header = _start(architecture, layers, width, inner, heads, context)
    header.add_layer_norm_eps(float(config.get("layer_norm_eps", 1e-12)))
    header.add_causal_attention(False)
    header.add_token_type_count(snapshot.number(config, "type_vocab_size", default=1))
    ranks = support.is_classifier(config)
    if ranks:
        header.add_classifier_output_labels(["relevance"])
    kept = {new: tensor for name, tensor in weights.items() if (new := _bert_name(name, ranks=ranks))}
    tensors = rename(kept, architecture, layers)
    if skipped and (positions := tensors.get("position_embd.weight")):
        tensors["position_embd.weight"] = positions.changed(lambda rows: rows[skipped:], (context, width))
    return Network(header, tensors, context)


def _bert_name(name: str, *, ranks: bool) -> str | None:
    """The name that the gguf library knows this tensor by, or None for a head that is not served."""
    for prefix in ("bert.", "distilbert.", "roberta."):
        name = name.removeprefix(prefix)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    if name.startswith(("cls.", "lm_head.", "vocab_")) or (name.startswith("pooler.") and not ranks):
        return None
    # llama.cpp ranks with dense, tanh, output: in a BERT cross-encoder the pooler is that dense layer.
    if name in ("classifier.weight", "classifier.bias"):
        return name.replace("classifier.", "classifier.out_proj.")
    return name.replace("pooler.dense.", "classifier.dense.")


def _smolvlm(snapshot: Snapshot, weights: Tensors, architecture: MODEL_ARCH) -> Network:
    text = {n.replace("text_model.", ""): t for n, t in weights.items() if not is_vision_tensor(n)}
    return _rotary_decoder(snapshot, text, architecture)


def is_vision_tensor(name: str) -> bool:
    return name.startswith(("model.vision_model.", "model.connector."))


_TABLE: Final[Mapping[str, tuple[MODEL_ARCH, Callable[[Snapshot, Tensors, MODEL_ARCH], Network]]]] = {
    "llama": (MODEL_ARCH.LLAMA, _rotary_decoder),
    "qwen2": (MODEL_ARCH.QWEN2, _rotary_decoder),
    "qwen3": (MODEL_ARCH.QWEN3, _rotary_decoder),
    "smollm3": (MODEL_ARCH.SMOLLM3, _rotary_decoder),
    "olmo2": (MODEL_ARCH.OLMO2, _rotary_decoder),
    "gpt2": (MODEL_ARCH.GPT2, _gpt2),
    "bert": (MODEL_ARCH.BERT, _bert),
    "smolvlm": (MODEL_ARCH.LLAMA, _smolvlm),
}


def read_network(snapshot: Snapshot, family: str) -> Network:
    architecture, read = _TABLE[family]
    network = read(snapshot, snapshot.tensors, architecture)
    if "token_embd.weight" not in network.tensors:
        raise ConversionError(f"The weights in {snapshot.folder} have no token embeddings", USE_A_GGUF)
    return network
