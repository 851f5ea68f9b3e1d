"""The two things that a conversion asks of llama.cpp itself: to quantize, and to accept the result."""

import ctypes
import os
import re
import threading
from pathlib import Path
from typing import Final

import llama_cpp
from gguf import LlamaFileType

from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.output import Progress
from backends.llama.native import library

_QUANTIZER_BUFFER_BYTES: Final = 64 << 20
_TENSOR_COUNT: Final = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")


def _fraction(log: library.Capture) -> float:
    """The log is the only place where llama.cpp gives its progress."""
    count = next(filter(None, map(_TENSOR_COUNT.match, reversed(log))), None)
    return (int(count[1]) - 1) / int(count[2]) if count else 0.0


def _reason(log: library.Capture) -> str:
    return log.first_error or "it gave no reason"


def quantize(source: Path, target: Path, file_type: LlamaFileType, progress: Progress) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = int(file_type)
    params.max_buf_size = _QUANTIZER_BUFFER_BYTES
    statuses: list[int] = []

    def work() -> None:
        paths = os.fsencode(source), os.fsencode(target)
        statuses.append(llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)))

    # On a thread of its own, so that this one can still take a signal and clean up.
    thread = threading.Thread(target=work, daemon=True)
    with library.captured_log(muted=True) as log:
        library.start()
        thread.start()
        while thread.is_alive():
            progress("quantizing", _fraction(log))
            thread.join(0.2)
    if statuses != [0]:
        raise ConversionError(
            f"llama.cpp could not quantize the model: {_reason(log)}",
            "Check that the disk has room, or choose another quantisation",
        )
    progress("quantizing", 1.0)


def verify(path: Path) -> None:
    """Have llama.cpp check the vocabulary and every tensor's name and shape, without reading weights."""
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 0
    params.no_alloc = True
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    with library.captured_log(muted=True) as log:
        library.start()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ConversionError(
            f"The weights do not match the model's own description; llama.cpp says: {_reason(log)}",
            USE_A_GGUF,
        )
    llama_cpp.llama_model_free(model)
