"""Tiny GGUF files with seeded random weights, for architectures that have no small real model.

They share one SentencePiece vocabulary that adds BOS and a leading space. Their greedy text is
printable nonsense that depends on the whole context and does not end by itself.
"""

import string
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType

WIDTH, INNER, HEADS, LAYERS = 64, 128, 2, 2
HEAD_SIZE = WIDTH // HEADS
RANK = 8
SLIDING_WINDOW = 32
RECURRENT, WINDOWED = "mamba", "gemma2"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_WORDS = ["apple", "red", "blue", "the", "Hi", "user", "assistant"]
_MERGED = list(dict.fromkeys(f"▁{word}"[:end] for word in _WORDS for end in range(2, len(word) + 2)))
TOKENS = [
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
    *((text, TokenType.NORMAL) for text in ["▁", *string.ascii_letters, *string.digits, *string.punctuation]),
    *((text, TokenType.NORMAL) for text in _MERGED),
    ("<|im_start|>", TokenType.CONTROL),
    ("<|im_end|>", TokenType.CONTROL),
]


def _layer(name, rows, columns=None, bias=False):
    """A matrix, or without `columns` a norm."""
    shape = (rows, columns) if columns else (rows,)
    return {f"{name}.weight": shape} | ({f"{name}.bias": (rows,)} if bias else {})


def _norms(*names, bias=True):
    return {key: shape for name in names for key, shape in _layer(name, WIDTH, bias=bias).items()}


def _square(*names):
    return {f"{name}.weight": (WIDTH, WIDTH) for name in names}


def _fused(bias):
    return (
        _layer("attn_qkv", 3 * WIDTH, WIDTH, bias)
        | _layer("attn_output", WIDTH, WIDTH, bias)
        | _layer("ffn_up", INNER, WIDTH, bias)
        | _layer("ffn_down", WIDTH, INNER, bias)
    )


def _low_rank(*names):
    pairs = [_layer(f"{name}1", RANK, WIDTH) | _layer(f"{name}2", WIDTH, RANK) for name in names]
    return {key: shape for pair in pairs for key, shape in pair.items()}


_GPT = _fused(bias=True) | _norms("attn_norm", "ffn_norm")
_LLAMA = (
    _square("attn_q", "attn_k", "attn_v", "attn_output")
    | _norms("attn_norm", "ffn_norm", bias=False)
    | _layer("ffn_gate", INNER, WIDTH)
    | _layer("ffn_up", INNER, WIDTH)
    | _layer("ffn_down", WIDTH, INNER)
)
_MAMBA = (
    _norms("attn_norm", bias=False)
    | _layer("ssm_in", 4 * WIDTH, WIDTH)
    | _layer("ssm_conv1d", 2 * WIDTH, 4, bias=True)
    | _layer("ssm_x", RANK + 2 * 16, 2 * WIDTH)
    | _layer("ssm_dt", 2 * WIDTH, RANK, bias=True)
    | _layer("ssm_out", WIDTH, 2 * WIDTH)
    | {"ssm_a": (2 * WIDTH, 16), "ssm_d": (2 * WIDTH,)}
)
_RWKV = (
    _norms("attn_norm", "attn_norm_2", "time_mix_ln")
    | _square("time_mix_key", "time_mix_value", "time_mix_receptance", "time_mix_output")
    | _layer("channel_mix_lerp_k", WIDTH)
    | _layer("channel_mix_key", INNER, WIDTH)
    | _layer("channel_mix_value", WIDTH, INNER)
)
_RWKV6 = (
    _RWKV
    | _square("time_mix_gate", "channel_mix_receptance")
    | _norms("time_mix_lerp_x", "time_mix_decay", "channel_mix_lerp_r", bias=False)
    | _low_rank("time_mix_decay_w")
    | _layer("time_mix_w1", 5 * RANK, WIDTH)
    | _layer("time_mix_first", HEADS, HEAD_SIZE)
    | {"time_mix_w2.weight": (5, WIDTH, RANK), "time_mix_lerp_fused.weight": (5, 1, 1, WIDTH)}
)
_RWKV7 = (
    _RWKV
    | _norms(*(f"time_mix_{name}" for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k")), bias=False)
    | _low_rank("time_mix_w", "time_mix_a", "time_mix_v", "time_mix_g")
    | {"time_mix_lerp_fused.weight": (6, 1, 1, WIDTH)}
)

_OUTPUT = _layer("output", len(TOKENS), WIDTH)
_RMS_END = _norms("output_norm", bias=False)
_END = _norms("output_norm") | _OUTPUT
_NORMED_START = _norms("token_embd_norm") | _END
_NO_ATTENTION = {"attention.head_count": 0}
_RWKV_KEYS = _NO_ATTENTION | {"wkv.head_size": HEAD_SIZE}
_RANKS = ("decay", "iclr", "value_residual_mix", "gate")
# llama.cpp's AVX-512 kernel for RWKV 7 overruns a head that is narrower than 64.
_RWKV7_KEYS = _NO_ATTENTION | {"wkv.head_size": 64} | {f"attention.{name}_lora_rank": RANK for name in _RANKS}

# For each architecture: the tensors of a layer, those outside the layers, and its own metadata.
_TABLE = {
    "llama": (_LLAMA, _RMS_END | _OUTPUT, {}),
    "gpt2": (_GPT, _END, {}),
    "gptneox": (_GPT, _END, {"use_parallel_residual": True}),
    "falcon": (_fused(bias=False) | _norms("attn_norm"), _END, {}),
    "mpt": (
        _fused(bias=False) | _norms("attn_norm", "ffn_norm", bias=False),
        _RMS_END | _OUTPUT,
        {"attention.max_alibi_bias": 8.0},
    ),
    "starcoder": (_GPT, _END, {}),
    "bloom": (_GPT, _NORMED_START, {}),
    "rwkv6": (_RWKV6, _NORMED_START, _RWKV_KEYS | {"time_mix_extra_dim": RANK, "time_decay_extra_dim": RANK}),
    "rwkv7": (_RWKV7, _NORMED_START, _RWKV7_KEYS),
    "mamba": (
        _MAMBA,
        _RMS_END | _OUTPUT,
        _NO_ATTENTION
        | {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 2 * WIDTH,
            "ssm.state_size": 16,
            "ssm.time_step_rank": RANK,
        },
    ),
    "gemma2": (
        _LLAMA | _norms("post_attention_norm", "post_ffw_norm", bias=False),
        _RMS_END,
        {"attention.sliding_window": SLIDING_WINDOW},
    ),
}
ARCHITECTURES = tuple(_TABLE)


def write_tiny_model(
    path, architecture="llama", *, seed=0, context_size=2048, chat_template=CHATML, pooling_type=0
) -> Path:
    """Write a model of about 0.5 MiB. `" apple"` is one token, and another `seed` is another model."""
    layer, outside, keys = _TABLE[architecture]
    writer = GGUFWriter(path, architecture)
    common = {
        "context_length": context_size,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if pooling_type:
        common["pooling_type"] = pooling_type
    for key, value in (common | keys).items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_file_type(0)
    add_vocabulary(writer, chat_template)
    if architecture in ("gpt2", "starcoder"):
        outside = outside | _layer("position_embd", context_size, WIDTH)
    return write_tensors(writer, _weights(_shapes(layer, outside), seed))


def write_wide_llama(path) -> Path:
    """Write a Llama whose rows hold whole k-quant blocks, with two query heads for each key head."""
    width, heads = 256, 4
    writer = GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(LAYERS)
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads // 2)
    writer.add_layer_norm_rms_eps(5e-6)
    add_vocabulary(writer, None)

    def widened(name, shape):
        rows, *columns = ({WIDTH: width, INNER: 2 * width}.get(size, size) for size in shape)
        return (rows // 2 if "attn_k" in name or "attn_v" in name else rows, *columns)

    shapes = _shapes(_LLAMA, _RMS_END | _OUTPUT)
    return write_tensors(
        writer, _weights({name: widened(name, shape) for name, shape in shapes.items()}, seed=0)
    )


def _shapes(layer, outside):
    layers = {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    return _layer("token_embd", len(TOKENS), WIDTH) | outside | layers


def _weights(shapes, seed):
    random = np.random.default_rng(seed)
    tensors = {name: _values(random, name, shape) for name, shape in shapes.items()}
    # Damp the logits of bytes and control tokens, so that greedy text is printable and goes on.
    is_text = np.array([kind == TokenType.NORMAL for _, kind in TOKENS])
    tensors.get("output.weight", tensors["token_embd.weight"])[~is_text] *= 0.1
    return tensors


def write_tiny_lora(path, *, seed=1) -> Path:
    """Write an adapter for the tiny `llama`, strong enough to change its greedy text."""
    writer = GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", float(RANK))
    random = np.random.default_rng(seed)
    tensors = {
        f"blk.{n}.{name}.weight.{half}": _values(random, name, shape)
        for n in range(LAYERS)
        for name in ("attn_q", "attn_v", "attn_output")
        for half, shape in (("lora_a", (RANK, WIDTH)), ("lora_b", (WIDTH, RANK)))
    }
    return write_tensors(writer, tensors)


def add_vocabulary(writer, chat_template):
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in TOKENS])
    writer.add_token_types([int(kind) for _, kind in TOKENS])
    writer.add_token_scores([-float(n) for n in range(len(TOKENS))])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    if chat_template:
        writer.add_chat_template(chat_template)


def _values(random, name, shape):
    if name.endswith("ssm_a"):
        return -random.uniform(0.01, 0.2, shape)
    if "lerp" in name:
        return random.uniform(0.2, 0.8, shape)
    if name.endswith("time_mix_decay.weight"):
        return random.uniform(-4, -2, shape)
    if name.endswith(".bias"):
        return random.normal(0, 0.02, shape)
    if len(shape) == 1:
        # Wide logits keep greedy choices clear of ties; strong layers stop a tied model from echoing.
        return random.normal(3 if "output_norm" in name or "post_" in name else 1, 0.02, shape)
    return random.normal(0, shape[-1] ** -0.5, shape)


def write_tensors(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.path)


def write_tiny_projector(path) -> Path:
    """Write a Gemma 4 projector for the tiny models. A token covers 6 x 6 pixels, and sees all the others."""
    writer, inputs = GGUFWriter(path, "clip"), 3 * 6 * 6
    writer.add_string("clip.projector_type", "gemma4uv")
    writer.add_bool("clip.has_vision_encoder", True)
    sizes = {"embedding_length": WIDTH, "projection_dim": WIDTH, "feed_forward_length": INNER}
    sizes |= {"block_count": 0, "attention.head_count": HEADS, "image_size": 224, "patch_size": 2}
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {
        "v.patch_embd.weight": (WIDTH, inputs),
        "v.patch_embd.bias": (WIDTH,),
        "v.position_embd.weight": (2, 1120, WIDTH),
        "mm.input_projection.weight": (WIDTH, WIDTH),
    }
    for index, size in enumerate((inputs, WIDTH, WIDTH), 1):
        shapes |= {f"v.patch_norm.{index}.{part}": (size,) for part in ("weight", "bias")}
    random = np.random.default_rng(0)
    return write_tensors(writer, {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()})
