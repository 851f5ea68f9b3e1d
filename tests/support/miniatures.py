"""Miniatures of today's model families: real architectures and kinds of cache, with seeded random weights.

Their greedy text is printable nonsense. It depends on tokens far back, so a wrong cache changes the logprobs.

    python -m tests.support.miniatures FOLDER [--vocabulary MODEL.gguf] [--template CHAT.jinja]
"""

import argparse
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFWriter, TokenType

from tests.support.tiny_models import CHATML, INNER, TOKENS, WIDTH, add_vocabulary, write_tensors

# Every attention layer has one head, so at f16 it caches 256 bytes a token.
HEAD_SIZE, STATE_SIZE, VALUE_HEADS = 64, 128, 2
EXPERTS, EXPERTS_USED = 8, 2


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _norms(*names):
    return _weights(**dict.fromkeys(names, (WIDTH,)))


def _attention(size=HEAD_SIZE, *, own_kv=True):
    queries = _weights(attn_q=(size, WIDTH), attn_q_norm=(size,), attn_output=(WIDTH, size))
    kv = _weights(attn_k=(size, WIDTH), attn_k_norm=(size,), attn_v=(size, WIDTH))
    return _norms("attn_norm") | queries | (kv if own_kv else {})


def _biased(**shapes):
    return _weights(**shapes) | {f"{name}.bias": shape[:-1] for name, shape in shapes.items()}


_FFN = _weights(ffn_gate=(INNER, WIDTH), ffn_up=(INNER, WIDTH), ffn_down=(WIDTH, INNER))
_GEMMA_FFN = _FFN | _norms("post_attention_norm", "ffn_norm", "post_ffw_norm")
_QWEN_FFN = _FFN | _norms("post_attention_norm")

_VALUES = VALUE_HEADS * STATE_SIZE
_CONVOLVED = 2 * STATE_SIZE + _VALUES
_DELTA_NET = (
    _QWEN_FFN
    | _norms("attn_norm")
    | _weights(attn_qkv=(_CONVOLVED, WIDTH), attn_gate=(_VALUES, WIDTH), ssm_conv1d=(_CONVOLVED, 4))
    | _weights(ssm_alpha=(VALUE_HEADS, WIDTH), ssm_beta=(VALUE_HEADS, WIDTH))
    | _weights(ssm_norm=(STATE_SIZE,), ssm_out=(WIDTH, _VALUES))
    | {"ssm_a": (VALUE_HEADS,), "ssm_dt.bias": (VALUE_HEADS,)}
)
# The queries' matrix also gives the gate of the layer's output.
_GATED_ATTENTION = _QWEN_FFN | _attention() | _weights(attn_q=(2 * HEAD_SIZE, WIDTH))
_MTP_HEAD = (
    _GATED_ATTENTION
    | _norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    | {"nextn.eh_proj.weight": (WIDTH, 2 * WIDTH)}
)
_HYBRID_LAYERS = [_DELTA_NET] * 3 + [_GATED_ATTENTION]
_HYBRID_KEYS = {
    "full_attention_interval": 4,
    "rope.dimension_count": HEAD_SIZE,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.inner_size": _VALUES,
    "ssm.state_size": STATE_SIZE,
    "ssm.time_step_rank": VALUE_HEADS,
}

_GPT_OSS = (
    _norms("attn_norm", "post_attention_norm")
    | _weights(**dict.fromkeys(("attn_q", "attn_k", "attn_v"), (HEAD_SIZE, WIDTH)), attn_sinks=(1,))
    | _biased(attn_output=(WIDTH, HEAD_SIZE), ffn_gate_inp=(EXPERTS, WIDTH))
    | _biased(ffn_gate_exps=(EXPERTS, INNER, WIDTH), ffn_up_exps=(EXPERTS, INNER, WIDTH))
    | _biased(ffn_down_exps=(EXPERTS, WIDTH, INNER))
)

_GEMMA4_WINDOWED = [True, True, False] * 3
_GEMMA4_SHARED = 3


def _gemma4_layer(n):
    own_kv = n < len(_GEMMA4_WINDOWED) - _GEMMA4_SHARED
    return _GEMMA_FFN | _attention(HEAD_SIZE if _GEMMA4_WINDOWED[n] else 2 * HEAD_SIZE, own_kv=own_kv)


_LATENT, _ROTATED = 96, 32
_LATENT_ATTENTION = (
    _FFN
    | _norms("attn_norm", "ffn_norm")
    | _weights(attn_q_a=(32, WIDTH), attn_q_a_norm=(32,), attn_q_b=(HEAD_SIZE, 32))
    | _weights(attn_kv_a_mqa=(_LATENT + _ROTATED, WIDTH), attn_kv_a_norm=(_LATENT,))
    | _weights(attn_k_b=(1, _LATENT, HEAD_SIZE - _ROTATED), attn_v_b=(1, HEAD_SIZE, _LATENT))
    | _weights(attn_output=(WIDTH, HEAD_SIZE))
)
_EXPERT_KEYS = {
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS_USED,
    "expert_feed_forward_length": INNER,
}


_GLM_ATTENTION = _attention() | _norms("post_attention_norm")
_GLM_HEAD = (
    _GLM_ATTENTION
    | _weights(ffn_gate_inp=(EXPERTS, WIDTH), ffn_down_exps=(EXPERTS, WIDTH, INNER))
    | _weights(ffn_gate_exps=(EXPERTS, INNER, WIDTH), ffn_up_exps=(EXPERTS, INNER, WIDTH))
    | _weights(ffn_gate_shexp=(INNER, WIDTH), ffn_up_shexp=(INNER, WIDTH), ffn_down_shexp=(WIDTH, INNER))
    | {"exp_probs_b.bias": (EXPERTS,)}
    | {name: shape for name, shape in _MTP_HEAD.items() if name.startswith("nextn.")}
)


@dataclass(frozen=True)
class Family:
    architecture: str
    layers: list
    keys: dict


FAMILIES = {
    # Qwen 3, to compare the others with.
    "dense": Family("qwen3", [_attention() | _FFN | _norms("ffn_norm")] * 2, {}),
    # Gemma 3: five window layers and a full one, a pattern that is in llama.cpp and not in the header.
    "window": Family("gemma3", [_attention() | _GEMMA_FFN] * 6, {"attention.sliding_window": 1024}),
    # Gemma 4: window layers have smaller heads, and the last layers read the cache of earlier ones.
    "shared_kv": Family(
        "gemma4",
        [_gemma4_layer(n) for n in range(len(_GEMMA4_WINDOWED))],
        {
            "attention.sliding_window": 512,
            "attention.sliding_window_pattern": _GEMMA4_WINDOWED,
            "attention.shared_kv_layers": _GEMMA4_SHARED,
            "attention.key_length": 2 * HEAD_SIZE,
            "attention.value_length": 2 * HEAD_SIZE,
            "attention.key_length_swa": HEAD_SIZE,
            "attention.value_length_swa": HEAD_SIZE,
            "rope.dimension_count_swa": HEAD_SIZE,
            "embedding_length_per_layer_input": 0,
        },
    ),
    # Qwen 3.5. As in the 9B model, a sequence's state is as large as 1,600 tokens of its KV cache.
    "hybrid": Family("qwen35", _HYBRID_LAYERS, _HYBRID_KEYS),
    # The same weights as `hybrid`, with a head for multi-token prediction. Its drafts are random too.
    "mtp": Family("qwen35", [*_HYBRID_LAYERS, _MTP_HEAD], _HYBRID_KEYS | {"nextn_predict_layers": 1}),
    # GLM-4.5: an MTP head on a model without recurrent layers.
    "dense_mtp": Family(
        "glm4moe",
        [*[_GLM_ATTENTION | _FFN] * 2, _GLM_HEAD],
        _EXPERT_KEYS | {"expert_shared_count": 1, "leading_dense_block_count": 2, "nextn_predict_layers": 1},
    ),
    # gpt-oss: every other layer has a window, and the experts are most of the weights.
    "experts": Family("gpt-oss", [_GPT_OSS] * 4, _EXPERT_KEYS | {"attention.sliding_window": 128}),
    # DeepSeek's latent attention, which caches keys only. Like the real model's first layers, it is dense.
    "mla": Family(
        "deepseek2",
        [_LATENT_ATTENTION] * 2,
        _EXPERT_KEYS
        | {
            "expert_shared_count": 1,
            "leading_dense_block_count": 2,
            "rope.dimension_count": _ROTATED,
            "attention.q_lora_rank": 32,
            "attention.kv_lora_rank": _LATENT,
            "attention.key_length": _LATENT + _ROTATED,
            "attention.value_length": _LATENT,
            "attention.key_length_mla": HEAD_SIZE,
            "attention.value_length_mla": HEAD_SIZE,
        },
    ),
}


def write_miniature(
    path, family, *, seed=0, context_size=131072, chat_template=CHATML, vocabulary=None, keys=None
) -> Path:
    """Write one of `FAMILIES`, of 0.5 to 4 MiB.

    It has the tiny models' vocabulary, unless `vocabulary` names a GGUF file to take one from.
    `keys` replaces header values, as in `{"attention.sliding_window": 32}`.
    """
    plan = FAMILIES[family]
    writer = GGUFWriter(path, plan.architecture)
    common = {
        "block_count": len(plan.layers),
        "context_length": context_size,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    for key, value in (common | plan.keys | (keys or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{plan.architecture}.{key}", value)
    writer.add_file_type(0)
    if vocabulary:
        is_text = _copy_vocabulary(writer, vocabulary, chat_template)
    else:
        add_vocabulary(writer, chat_template)
        is_text = [kind == TokenType.NORMAL for _, kind in TOKENS]

    table = (len(is_text), WIDTH)
    shapes = _weights(token_embd=table, output=table, output_norm=(WIDTH,))
    if plan.architecture == "gemma4":
        shapes |= _weights(rope_freqs=(HEAD_SIZE,))
    for n, layer in enumerate(plan.layers):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    tensors = {name: _values(random, plan.architecture, name, shape) for name, shape in shapes.items()}
    # Damp the logits of bytes and control tokens, so that greedy text is printable and goes on.
    tensors["output.weight"][~np.array(is_text)] *= 0.1
    return write_tensors(writer, tensors)


def make_predictable(path):
    """Rewrite a miniature so that its next token often follows from the last, and its MTP head knows how.

    Large embeddings outweigh the layers, in the model and in the head. The layers still decide some tokens.
    """
    for tensor in GGUFReader(path, "r+").tensors:
        if tensor.name == "token_embd.weight":
            tensor.data[:] *= 40
        elif tensor.name.endswith("eh_proj.weight"):
            tensor.data[:] += 8 * np.eye(WIDTH, 2 * WIDTH, dtype=np.float32)
    return path


@functools.cache
def _tokenizer_of(source):
    """Each key's value and types. It is cached because reading a real vocabulary takes seconds."""
    fields = GGUFReader(source).fields.items()
    return {
        key: (field.contents(), *field.types) for key, field in fields if key.startswith("tokenizer.ggml.")
    }


def _copy_vocabulary(writer, source, chat_template):
    """Returns which of the tokens are plain text."""
    tokenizer = _tokenizer_of(source)
    for key, value_and_types in tokenizer.items():
        writer.add_key_value(key, *value_and_types)
    if chat_template:
        writer.add_chat_template(chat_template)
    return [kind == TokenType.NORMAL for kind in tokenizer["tokenizer.ggml.token_type"][0]]


def _values(random, architecture, name, shape):
    if name.endswith("ssm_a"):
        # The state fades slowly, so that it still tells of a token that is thousands back.
        return -random.uniform(1e-4, 1e-3, shape)
    if name.endswith(".bias"):
        return random.normal(0, 0.02, shape)
    if name == "output_norm.weight":
        # Wide logits keep greedy choices clear of ties.
        return np.full(shape, 3.0)
    if name.endswith("attn_q_norm.weight") and architecture == "gemma4":
        # Gemma 4 does not scale its attention scores, and would otherwise attend to one token only.
        return np.full(shape, shape[0] ** -0.5)
    return random.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else np.ones(shape)


def main():
    parser = argparse.ArgumentParser(description="Write a miniature of each family, as FAMILY.gguf.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vocabulary", type=Path, help="a GGUF file whose tokenizer the miniatures take")
    parser.add_argument("--template", type=Path, help="a Jinja chat template; the default is ChatML")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    template = args.template.read_text() if args.template else CHATML
    for family in FAMILIES:
        path = args.folder / f"{family}.gguf"
        print(write_miniature(path, family, chat_template=template, vocabulary=args.vocabulary))


if __name__ == "__main__":
    main()
