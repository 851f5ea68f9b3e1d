"""Reads a SentencePiece `tokenizer.model`, which is a protobuf message, without its schema."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from gguf import TokenType
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from backends.convert.errors import FETCH_AGAIN, ConversionError

# Field numbers of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _ADD_DUMMY_PREFIX = 3, 3
_BPE: Final = 2


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    score: float
    # GGUF numbers its token types as SentencePiece does.
    type: TokenType


@dataclass(frozen=True, slots=True)
class SentencePieceModel:
    pieces: list[Piece]
    is_bpe: bool
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    try:
        fields = _fields(path.read_bytes())
        pieces = [_piece(data) for number, data in fields if number == _PIECES]
        trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (_TRAINER, _NORMALIZER))
    except (DecodeError, ValueError, TypeError, KeyError):
        pieces = []
    if not pieces:
        raise ConversionError(f"{path} is not a SentencePiece model", FETCH_AGAIN)
    return SentencePieceModel(
        pieces, trainer.get(_MODEL_TYPE) == _BPE, bool(normalizer.get(_ADD_DUMMY_PREFIX, True))
    )


def _piece(data: bytes) -> Piece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", struct.pack("<I", fields.get(_SCORE, 0)))
    return Piece(fields[_TEXT].decode(), score, TokenType(fields.get(_TYPE, TokenType.NORMAL)))


def _fields(data: bytes) -> list[tuple[int, Any]]:
    fields: Any = UnknownFieldSet(Empty.FromString(data))
    return [(field.field_number, field.data) for field in fields]
