"""A transformers Whisper checkpoint as whisper.cpp's own file, which predates GGUF."""

import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType
from gguf.vocab import bytes_to_unicode

from backends.convert.errors import FETCH_AGAIN, ConversionError
from backends.convert.output import Meter, Progress, Result
from backends.convert.precision import file_type
from backends.convert.snapshot import Snapshot
from backends.convert.tensors import Encoded, Floats, Tensor, encoded

_MAGIC: Final = 0x67676D6C
_QUANTIZATIONS: Final = ("f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
_HEADER_KEYS: Final = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)
# From transformers' names to OpenAI's, applied in order.
_RENAMES: Final = (
    (r"^model\.", ""),
    (r"^encoder\.layer_norm", "encoder.ln_post"),
    (r"^decoder\.layer_norm", "decoder.ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    (r"\.layers\.", ".blocks."),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
)
_NYQUIST_HZ: Final = 8000
_FFT_BINS: Final = 201


def write_whisper(snapshot: Snapshot, path: Path, quantization: str, progress: Progress) -> Result:
    if quantization not in _QUANTIZATIONS:
        raise ConversionError(
            f"A Whisper model cannot be stored as {quantization}",
            f"Choose one of {', '.join(_QUANTIZATIONS)}",
        )
    header = [snapshot.number(snapshot.config, key) for key in _HEADER_KEYS]
    matrices = GGMLQuantizationType[quantization.upper()]
    # The output projection is tied to the token embedding.
    named = {_rename(name): tensor for name, tensor in snapshot.tensors.items() if name != "proj_out.weight"}
    tensors = {name: _encode(name, tensor, matrices) for name, tensor in named.items()}
    version = 0 if quantization == "f16" else GGML_QUANT_VERSION * 1000
    filters, tokens = mel_filters(header[-1]), _tokens(snapshot)
    meter = Meter(path, tensors, progress)
    with path.open("wb") as file:
        file.write(_integers(_MAGIC, *header, version + file_type(quantization)))
        file.write(_integers(*filters.shape) + filters.tobytes())
        file.write(_integers(len(tokens)) + b"".join(_integers(len(token)) + token for token in tokens))
        for name, tensor in tensors.items():
            file.write(
                _integers(len(tensor.shape), len(name), tensor.type, *tensor.shape[::-1]) + name.encode()
            )
            meter.copy(tensor, file)
    return Result("whisper", "transcription", snapshot.number(snapshot.config, "max_target_positions"))


def mel_filters(bands: int) -> Floats:
    """Slaney's filter bank: triangles of equal area, evenly spaced below 1 kHz and by ratio above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_NYQUIST_HZ / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, _NYQUIST_HZ, _FFT_BINS)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(min=0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _encode(name: str, tensor: Tensor, matrices: GGMLQuantizationType) -> Encoded:
    if ".conv" in name and name.endswith(".bias"):
        return replace(encoded(tensor, GGMLQuantizationType.F32), shape=(*tensor.shape, 1))
    if ".conv" in name:
        return encoded(tensor, GGMLQuantizationType.F16)
    is_matrix = len(tensor.shape) == 2 and name.endswith(".weight")
    return encoded(tensor, matrices if is_matrix else GGMLQuantizationType.F32)


def _tokens(snapshot: Snapshot) -> list[bytes]:
    """The text tokens in order. whisper.cpp works out the control tokens from the vocabulary's size."""
    vocab = snapshot.settings("vocab.json") or snapshot.settings("tokenizer.json").get("model", {}).get(
        "vocab"
    )
    if not vocab:
        raise ConversionError(f"{snapshot.folder} has neither vocab.json nor tokenizer.json", FETCH_AGAIN)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return [bytes(byte_of[letter] for letter in text) for text in sorted(vocab, key=vocab.__getitem__)]


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
