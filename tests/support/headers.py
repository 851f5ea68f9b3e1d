"""Weights files that are little more than a header, for code that reads no further."""

import struct

import numpy as np
from gguf import GGUFWriter

WHISPER = b"lmgg" + struct.pack("<11i", 51865, 1500, 384, 6, 4, 448, 384, 6, 4, 80, 1)
GGML = b"lmgg" + struct.pack("<11i", 50400, 2048, 4096, 16, 28, 64, 2, 0, 0, 0, 0)
GGJT_3 = b"tjgg" + struct.pack("<8i", 3, 32000, 4096, 256, 32, 32, 128, 2)


def write_header(path, architecture, keys=None, tensors=("token_embd.weight",)):
    """A GGUF file with `keys`, in which a leading dot stands for the architecture's name."""
    writer = GGUFWriter(path, architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in (keys or {}).items():
        adders[type(value)](architecture + key if key.startswith(".") else key, value)
    for name in tensors:
        writer.add_tensor(name, np.zeros((4, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _decoder(layers, width, inner, heads, kv_heads, head_size, context=131072):
    return {
        ".block_count": layers,
        ".context_length": context,
        ".embedding_length": width,
        ".feed_forward_length": inner,
        ".attention.head_count": heads,
        ".attention.head_count_kv": kv_heads,
        ".attention.key_length": head_size,
        ".attention.value_length": head_size,
    }


def _gemma4_windows(layers, window, shared):
    return {
        ".attention.sliding_window": window,
        ".attention.sliding_window_pattern": ([True] * 5 + [False]) * (layers // 6),
        ".attention.key_length_swa": 256,
        ".attention.value_length_swa": 256,
        ".attention.shared_kv_layers": shared,
    }


_QWEN35_STATE = {
    ".ssm.conv_kernel": 4,
    ".ssm.inner_size": 4096,
    ".ssm.state_size": 128,
    ".ssm.group_count": 16,
}
# The architectures and shapes of published models, as arguments for `write_header`.
REAL_SHAPES = {
    "gemma-4-31b": (
        "gemma4",
        _decoder(60, 5376, 21504, 32, ([16] * 5 + [4]) * 10, 512, 262144) | _gemma4_windows(60, 1024, 0),
    ),
    "gemma-4-e4b": ("gemma4", _decoder(42, 2560, 10240, 8, 2, 512) | _gemma4_windows(42, 512, 18)),
    "qwen3.5-9b": (
        "qwen35",
        _decoder(32, 4096, 12288, 16, 4, 256, 262144) | _QWEN35_STATE | {".full_attention_interval": 4},
    ),
    "gpt-oss-20b": ("gpt-oss", _decoder(24, 2880, 2880, 64, 8, 64) | {".attention.sliding_window": 128}),
}
