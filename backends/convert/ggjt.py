"""Converts the Llama files that llama.cpp wrote from May to August 2023 ("ggmlv3", GGJT version 3)."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Final

from gguf import GGML_QUANT_SIZES, MODEL_ARCH, GGMLQuantizationType, GGUFWriter, TokenType

from backends.convert import native
from backends.convert.errors import FETCH_AGAIN, USE_A_GGUF, ConversionError
from backends.convert.families import rename
from backends.convert.output import Progress, Result, write_gguf
from backends.convert.precision import write_model
from backends.convert.tensors import Encoded, decoded, raw

# The file holds neither figure. These are what llama.cpp assumed at the time.
DEFAULT_RMS_NORM_EPS: Final = 5e-6
DEFAULT_CONTEXT_SIZE: Final = 2048

_OTHER_FORMATS: Final = {
    b"lmgg": "an unversioned GGML file (GPT-J, GPT-2, MPT, BERT, Whisper or Llama of early 2023)",
    b"fmgg": "a GGMF file (Llama of March 2023, or RWKV)",
    b"algg": "a GGLA LoRA adapter",
    b"ccgg": "a GGCC file (Falcon)",
    b"nsgg": "a GGSN session file",
}
_MARKERS: Final = ((b"<unk>", TokenType.UNKNOWN), (b"<s>", TokenType.CONTROL), (b"</s>", TokenType.CONTROL))
_MAX_TEXT_BYTES: Final = 4096
_MAX_TOKENS: Final = 1 << 20
_ALIGNMENT: Final = 32


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.size_bytes = path.stat().st_size

    def take(self, count: int) -> bytes:
        if count > _MAX_TEXT_BYTES:
            raise self.foreign()
        if len(data := self.file.read(count)) < count:
            raise self.cut_off()
        return data

    def integers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self.take(4 * count))

    def cut_off(self) -> ConversionError:
        return ConversionError(f"{self.path} is cut off", FETCH_AGAIN)

    def foreign(self) -> ConversionError:
        return ConversionError(
            f"{self.path} is a GGJT v3 file, but is damaged or not a Llama model", USE_A_GGUF
        )


def convert_ggjt(
    source: Path,
    draft: Path,
    quantization: str | None,
    progress: Progress,
    rms_norm_eps: float = DEFAULT_RMS_NORM_EPS,
    context_size: int = DEFAULT_CONTEXT_SIZE,
) -> Result:
    """Tensors are copied as they are, unless `quantization` asks for another type."""
    with source.open("rb") as file:
        _check_format(source, file.read(8))
        reader = _Reader(source, file)
        vocab_size, width, _, heads, layers, _, file_type = reader.integers(7)
        if not (heads and width >= heads and 0 < vocab_size <= _MAX_TOKENS):
            raise reader.foreign()
        header = GGUFWriter(None, "llama")
        _add_vocabulary(header, reader, vocab_size)
        found = dict(_read_tensors(reader))
    if "layers.0.feed_forward.w1.weight" not in found or "layers.0.attention.wk.weight" not in found:
        raise reader.foreign() if found else reader.cut_off()
    tensors = rename(found, MODEL_ARCH.LLAMA, layers)
    header.add_block_count(layers)
    header.add_context_length(context_size)
    header.add_embedding_length(width)
    header.add_feed_forward_length(tensors["blk.0.ffn_gate.weight"].shape[0])
    header.add_head_count(heads)
    # 2023 configs had to state this as `ngqa`, but the key matrix shows it.
    header.add_head_count_kv(tensors["blk.0.attn_k.weight"].shape[0] // (width // heads))
    header.add_rope_dimension_count(width // heads)
    header.add_layer_norm_rms_eps(rms_norm_eps)
    if quantization is None:
        header.add_file_type(file_type)
        write_gguf(draft, header, tensors, progress)
        native.verify(draft)
    else:
        write_model(draft, header, {name: decoded(t) for name, t in tensors.items()}, quantization, progress)
    return Result("llama", "completion", context_size)


def _check_format(path: Path, start: bytes) -> None:
    magic, version = start[:4], int.from_bytes(start[4:], "little")
    if magic == b"tjgg" and version == 3:
        return
    if magic == b"GGUF":
        raise ConversionError(f"{path} is already a GGUF file", "Put it in the models folder as it is")
    if name := f"a GGJT v{version} file" if magic == b"tjgg" else _OTHER_FORMATS.get(magic):
        raise ConversionError(f"{path} is {name}; only GGJT v3 (ggmlv3) Llama files convert", USE_A_GGUF)
    raise ConversionError(
        f"{path} is {'not a GGML file' if start else 'empty'}",
        "Give a ggmlv3 file, or the folder that holds config.json and the safetensors",
    )


def _add_vocabulary(header: GGUFWriter, reader: _Reader, size: int) -> None:
    types: dict[bytes, int] = {}
    scores: list[float] = []
    for token in range(size):
        text, kind = _piece(token, reader.take(*reader.integers(1)))
        scores.extend(struct.unpack("<f", reader.take(4)))
        # llama.cpp needs every token's text to be its own.
        if not text or text in types:
            text, kind = b"[PAD%d]" % token, TokenType.UNUSED
        types[text] = int(kind)
    header.add_tokenizer_model("llama")
    header.add_tokenizer_pre("default")
    header.add_token_list(list(types))
    header.add_token_types(list(types.values()))
    header.add_token_scores(scores)
    header.add_unk_token_id(0)
    header.add_bos_token_id(1)
    header.add_eos_token_id(2)
    header.add_add_bos_token(True)


def _piece(token: int, text: bytes) -> tuple[bytes, TokenType]:
    """GGJT stored what a token prints; GGUF stores SentencePiece's spelling of it."""
    if token < len(_MARKERS):
        return _MARKERS[token]
    if token < len(_MARKERS) + 256 and text == bytes([token - len(_MARKERS)]):
        return b"<0x%02X>" % text[0], TokenType.BYTE
    return text.replace(b" ", "▁".encode()), TokenType.NORMAL


def _read_tensors(reader: _Reader) -> Iterator[tuple[str, Encoded]]:
    while reader.file.tell() < reader.size_bytes:
        rank, name_bytes, type_number = reader.integers(3)
        if rank not in (1, 2) or type_number not in GGML_QUANT_SIZES:
            raise reader.foreign()
        shape, stored_as = reader.integers(rank)[::-1], GGMLQuantizationType(type_number)
        name = reader.take(name_bytes).decode(errors="replace")
        if 0 in shape:
            raise reader.foreign()
        if shape[-1] % GGML_QUANT_SIZES[stored_as][0]:
            raise ConversionError(
                f"{reader.path} has k-quants with blocks of 64, which llama.cpp has dropped", USE_A_GGUF
            )
        offset = reader.file.tell() + -reader.file.tell() % _ALIGNMENT
        tensor = raw(reader.path, offset, shape, stored_as)
        if reader.file.seek(offset + tensor.size_bytes) > reader.size_bytes:
            raise reader.cut_off()
        # Some converters kept Meta's table of rotations, which llama.cpp computes.
        if name != "rope.freqs":
            yield name, tensor
