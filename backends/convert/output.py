"""Writing a converted file: streamed, with progress, and in place only once it is whole."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil
from gguf import GGML_QUANT_VERSION, GGUFWriter

from backends.convert.errors import ConversionError
from backends.convert.support import Phase
from backends.convert.tensors import Encoded

# Takes a phase, and how much of it is done, from 0 to 1.
Progress = Callable[[Phase, float], None]


@dataclass(frozen=True, slots=True)
class Result:
    backend: str
    kind: str
    context_size: int
    mmproj: bool = False


@contextmanager
def scratch(path: Path, tag: str) -> Iterator[Path]:
    """A hidden file beside `path`, removed afterwards, along with any that a killed run left."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.{tag}"):
        pid = stale.suffixes[-2].lstrip(".")
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            stale.unlink(missing_ok=True)
    file = path.with_name(f".{path.name}.{os.getpid()}.{tag}")
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a draft to write. It becomes `path` if the block ends well and has written it."""
    with scratch(path, "draft") as draft:
        yield draft
        if draft.exists():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(path)


class Meter:
    """Copies tensors to a file and reports how far it is. Refuses at once if they cannot fit."""

    def __init__(self, path: Path, tensors: Mapping[str, Encoded], progress: Progress) -> None:
        self._total_bytes = sum(tensor.size_bytes for tensor in tensors.values())
        self._done_bytes = 0
        self._report: Callable[[], None] = lambda: progress(
            "converting", self._done_bytes / self._total_bytes
        )
        if (free_bytes := shutil.disk_usage(path.parent).free) < self._total_bytes:
            raise ConversionError(
                f"Converting needs {self._total_bytes >> 20} MiB in {path.parent}, "
                f"and {free_bytes >> 20} MiB are free",
                "Free some disk space",
                "disk_full",
            )

    def copy(self, tensor: Encoded, file: BinaryIO) -> None:
        for chunk in tensor.chunks():
            self._done_bytes += file.write(chunk)
            self._report()


def write_gguf(path: Path, header: GGUFWriter, tensors: Mapping[str, Encoded], progress: Progress) -> None:
    meter = Meter(path, tensors, progress)
    header.add_quantization_version(GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        header.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.type)
    try:
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()
    # The library's own writer wants each tensor whole in memory.
    with path.open("ab") as file:
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % header.data_alignment))
            meter.copy(tensor, file)
        file.write(bytes(-file.tell() % header.data_alignment))
