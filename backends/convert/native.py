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

_GGML_LOG_ERROR: Final = 4
_QUANTIZER_BUFFER_BYTES: Final = 64 << 20
_TENSOR_COUNT: Final = re.compile(rb"\[\s*(\d+)/\s*(\d+)\]")


class _Log:
    """Takes llama.cpp's log, which is the only place where it gives progress and reasons."""

    def __init__(self) -> None:
        self.fraction = 0.0
        self.errors: list[str] = []
        self._callback = llama_cpp.llama_log_callback(self._take)

    def listen(self) -> None:
        self.fraction, self.errors = 0.0, []
        llama_cpp.llama_log_set(self._callback, ctypes.c_void_p())

    def reason(self) -> str:
        return self.errors[0] if self.errors else "it gave no reason"

    def _take(self, level: int, text: bytes, _: object) -> None:
        if level == _GGML_LOG_ERROR:
            self.errors.append(text.decode(errors="replace").strip())
        elif count := _TENSOR_COUNT.match(text):
            self.fraction = (int(count[1]) - 1) / int(count[2])


# llama.cpp keeps the callback for as long as the process lives.
_LOG: Final = _Log()


def quantize(source: Path, target: Path, file_type: LlamaFileType, progress: Progress) -> None:
    _LOG.listen()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = int(file_type)
    params.max_buf_size = _QUANTIZER_BUFFER_BYTES
    statuses: list[int] = []

    def work() -> None:
        paths = os.fsencode(source), os.fsencode(target)
        statuses.append(llama_cpp.llama_model_quantize(*paths, ctypes.pointer(params)))

    # On a thread of its own, so that this one can still take a signal and clean up.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    while thread.is_alive():
        progress("quantizing", _LOG.fraction)
        thread.join(0.2)
    if statuses != [0]:
        raise ConversionError(
            f"llama.cpp could not quantize the model: {_LOG.reason()}",
            "Check that the disk has room, or choose another quantisation",
        )
    progress("quantizing", 1.0)


def verify(path: Path) -> None:
    """Have llama.cpp check the vocabulary and every tensor's name and shape, without reading weights."""
    _LOG.listen()
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 0
    params.no_alloc = True
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ConversionError(
            f"The weights do not match the model's own description; llama.cpp says: {_LOG.reason()}",
            USE_A_GGUF,
        )
    llama_cpp.llama_model_free(model)
