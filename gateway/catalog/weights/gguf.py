"""Facts from a GGUF header. Every count and length is checked against the file's size before it is used."""

import functools
import math
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Final

from gateway.catalog.watch import Stamp, stamp
from gateway.catalog.weights import infill
from gateway.errors import YardError, is_out_of_descriptors

_MAX_HEADER_BYTES: Final = 256 * 1024**2
_MAX_KEPT_BYTES: Final = 4 * 1024**2
_MAX_ENTRIES: Final = 65_536
_MAX_STRINGS: Final = 4_000_000
_SHORT_ARRAY: Final = 512
_CHUNK_BYTES: Final = 256 * 1024
_STRING, _ARRAY = 8, 9
_NUMBERS: Final = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_ENCODERS: Final = frozenset(("t5encoder", "gemma-embedding", "gemma-embedding2", "llama-embed"))
_SPLIT: Final = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)

# The gguf package has these two tables too, but importing it loads numpy. A test keeps them equal.
# fmt: off
BLOCKS: Final = {  # tensor type: values in a block, bytes in a block
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54),
    35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
}
FILE_TYPES: Final = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0",
}
# fmt: on


@dataclass(frozen=True)
class GgufFacts:
    architecture: str
    # Scalars and short arrays, by their full keys.
    metadata: dict[str, Any]
    vocab_size: int
    parameter_count: int
    tensor_bytes: int
    # Such as "Q8_0"; empty if the header does not say.
    file_type: str
    # The first word of each tensor's name, such as "blk" or "cls".
    tensor_groups: frozenset[str] = frozenset()
    # Which of pre, suf and mid the vocabulary has a fill-in-the-middle token for, going by its spelling.
    infill_roles: frozenset[str] = frozenset()

    @property
    def is_encoder(self) -> bool:
        """Whether the model attends in both directions, so that it has no KV cache and generates no text."""
        is_bidirectional = self.metadata.get(f"{self.architecture}.attention.causal") is False
        return is_bidirectional or "bert" in self.architecture or self.architecture in _ENCODERS

    def number(self, key: str) -> int:
        """The architecture's whole number `key`, such as `context_length`; 0 if there is none."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and 0 < value < 2**31 else 0


def read_facts(path: Path) -> GgufFacts:
    """The header's facts, with sizes summed over a split file's parts. Cached. Raises YardError."""
    first, *others = (_read_part(part, stamp(part)) for part in split_parts(path))
    for facts in (first, *others):
        if isinstance(facts, tuple):
            raise YardError("model_load_failed", *facts)
    assert isinstance(first, GgufFacts)
    for other in others:
        assert isinstance(other, GgufFacts)
        first = replace(
            first,
            parameter_count=first.parameter_count + other.parameter_count,
            tensor_bytes=first.tensor_bytes + other.tensor_bytes,
            tensor_groups=first.tensor_groups | other.tensor_groups,
        )
    return first


def split_parts(path: Path) -> list[Path]:
    """Every part of the split file that `path` is a part of, in order; else `path` alone."""
    if not (match := _SPLIT.fullmatch(path.name)) or not 1 <= int(match[2]) <= int(match[3]) <= 1000:
        return [path]
    stem, _, count, suffix = match.groups()
    return [path.with_name(f"{stem}-{part:05}-of-{count}{suffix}") for part in range(1, int(count) + 1)]


def part_names(stem: str, count: int, suffix: str = ".gguf") -> list[str]:
    """The file names by which llama.cpp finds each of `count` parts."""
    if count == 1:
        return [stem + suffix]
    return [f"{stem}-{part:05}-of-{count:05}{suffix}" for part in range(1, count + 1)]


def plain_stem(path: Path) -> str:
    """The name without its suffix and its part number."""
    return match[1] if (match := _SPLIT.fullmatch(path.name)) else path.stem


@functools.lru_cache(maxsize=256)
def _read_part(path: Path, _stamp: Stamp) -> GgufFacts | tuple[str, str]:
    """The facts, or the cause and remedy of a failure, which is worth caching too."""
    again = "Delete it and download it again"
    if not os.path.isfile(path):
        return f"The weights file {path} is missing", "Download it, or correct its name in the config"
    try:
        with path.open("rb") as file:
            return _Header(file).read()
    except EOFError as error:
        return f"{path} is cut off (truncated): {error}", again
    except ValueError as error:
        return f"{path} is not a valid GGUF file: {error}", again
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return f"Cannot read {path} ({error.strerror})", "Check its permissions"


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._kept_bytes = 0
        self._skipped_strings = 0
        self._infill_roles: set[str] = set()
        self._lengths: dict[str, int] = {}

    def read(self) -> GgufFacts:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, and llama.cpp reads 2 and 3")
        tensor_count, key_count = self._number("Q"), self._number("Q")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise ValueError(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata = {}
        for _ in range(key_count):
            key = self._text()
            if (value := self._value(key)) is not None:
                metadata[key] = value
        tensors = [self._tensor() for _ in range(tensor_count)]
        file_type = metadata.get("general.file_type")
        return GgufFacts(
            architecture=str(metadata.get("general.architecture", ""))[:64],
            metadata=metadata,
            vocab_size=self._lengths.get("tokenizer.ggml.tokens", 0),
            parameter_count=sum(count for _, count, _ in tensors),
            tensor_bytes=self._data_bytes(metadata, max((end for _, _, end in tensors), default=0)),
            file_type=FILE_TYPES.get(file_type, "") if isinstance(file_type, int) else "",
            tensor_groups=frozenset(name.partition(".")[0] for name, _, _ in tensors),
            infill_roles=frozenset(self._infill_roles),
        )

    def _data_bytes(self, metadata: dict[str, Any], data_bytes: int) -> int:
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is not a positive number")
        needed = -(-self._file.tell() // alignment) * alignment + data_bytes
        if data_bytes and needed > self._size:
            raise EOFError(f"it has {self._size:,} bytes, and its header needs {needed:,}")
        return data_bytes

    def _tensor(self) -> tuple[str, int, int]:
        """A tensor's name, its count of values, and the offset at which its data ends."""
        name = self._text()
        if (rank := self._number("I")) > 8:
            raise ValueError(f"a tensor has {rank} dimensions")
        count = math.prod(self._number("Q") for _ in range(rank))
        # A type newer than the table counts as empty: llama.cpp decides whether it loads.
        block_values, block_bytes = BLOCKS.get(self._number("I"), (1, 0))
        return name, count, self._number("Q") + count // block_values * block_bytes

    def _value(self, key: str) -> Any:
        if (kind := self._number("I")) != _ARRAY:
            return self._scalar(kind)
        kind, length = self._number("I"), self._number("Q")
        self._lengths[key] = length
        if length <= _SHORT_ARRAY and not key.startswith("tokenizer.ggml."):
            return [self._scalar(kind) for _ in range(length)]
        if kind == _STRING:
            self._skip_strings(length, are_tokens=key == "tokenizer.ggml.tokens")
        else:
            self._seek(self._file.tell() + length * struct.calcsize(self._format(kind)))
        return None

    def _scalar(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        value = self._number(self._format(kind))
        return value if math.isfinite(value) else None

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _skip_strings(self, count: int, are_tokens: bool) -> None:
        self._require(self._file.tell() + 8 * count)
        self._skipped_strings += count
        if self._skipped_strings > _MAX_STRINGS:
            raise ValueError(f"it claims {self._skipped_strings} strings")
        # A vocabulary has hundreds of thousands of strings, so this loop makes no call that it can avoid.
        unpack = struct.Struct("<Q").unpack_from
        while count:
            start = self._file.tell()
            self._require(start + 8)
            chunk, at = self._file.read(_CHUNK_BYTES), 0
            if (last := len(chunk) - 8) < 0:
                raise EOFError("it shrank while it was read")
            while count and at <= last:
                at += 8 + unpack(chunk, at)[0]
                count -= 1
            if are_tokens:
                # The chunk's last string may end after it.
                strings = chunk + self._file.read(infill.LONGEST_BYTES)
                self._infill_roles.update(infill.spelt_roles(strings[:at]))
            self._seek(start + at)

    def _text(self) -> str:
        if (length := self._number("Q")) > _MAX_KEPT_BYTES // 4:
            self._seek(self._file.tell() + length)
            return ""
        return self._bytes(length).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, length: int) -> bytes:
        self._kept_bytes += length
        if self._kept_bytes > _MAX_KEPT_BYTES:
            raise ValueError("its metadata is too large")
        if len(data := self._file.read(length)) < length:
            raise EOFError(f"it ends inside its header, at {self._size:,} bytes")
        return data

    def _seek(self, position: int) -> None:
        self._require(position)
        self._file.seek(position)

    def _require(self, position: int) -> None:
        if position > self._size:
            raise EOFError(f"it ends inside its header, at {self._size:,} bytes")
        if position > _MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
