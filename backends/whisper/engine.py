"""whisper.cpp, by pywhispercpp's low-level module: its `Model` hides failed loads and downloads files."""

import ctypes
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import _pywhispercpp as native
import numpy as np

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from backends.threads.governor import governor
from backends.whisper.windows import SAMPLE_RATE, Window

# ggml's log levels.
WARNING, ERROR = 3, 4
TICKS_PER_S = 100
MB = 1e6

log = logging.getLogger(__name__)

# The bindings leave these two functions out. They are found through the bindings' own link to the library.
_library = ctypes.CDLL(native.__file__)
_full_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(("whisper_lang_str_full", _library))
_no_speech_prob = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p, ctypes.c_int)(
    ("whisper_full_get_segment_no_speech_prob", _library)
)
LANGUAGES: dict[str, str] = {
    native.whisper_lang_str(index): _full_name(index).decode()
    for index in range(native.whisper_lang_max_id() + 1)
}


@dataclass
class Task:
    # A key of LANGUAGES. When it is empty, the first window fills it in.
    language: str
    translate: bool
    prompt: str
    temperature: float
    word_times: bool


class Engine:
    def __init__(self, weights: Path, threads: int, use_gpu: bool, beam_size: int) -> None:
        self._threads, self._beam_size = threads or 1, beam_size
        self._context, report = _open(weights, use_gpu)
        self._first_special: int = native.whisper_token_eot(self._context)
        self.multilingual = bool(native.whisper_is_multilingual(self._context))
        self.prompt_limit: int = native.whisper_n_text_ctx(self._context) // 2 - 1
        # Models before large-v3 have no token for the last language.
        known = native.whisper_token_translate(self._context) - native.whisper_token_sot(self._context) - 1
        self.languages = list(LANGUAGES)[:known] if self.multilingual else ["en"]
        self.device = _measure(report)
        self.device.layers = native.whisper_model_n_audio_layer(self._context)
        self.device.layers += native.whisper_model_n_text_layer(self._context)

    def count_tokens(self, text: str) -> int:
        # Given no room, it writes nothing and returns the count, negated.
        return -int(native.whisper_tokenize(self._context, text, 0, 0))

    def hear(self, window: Window, task: Task, cancelled: Callable[[], bool]) -> list[pb.Segment]:
        """Blocks. `cancelled` is asked around each pass of the encoder and after each token."""

        def between_graphs() -> bool:
            governor.adapt()
            return cancelled()

        params = self._params(task)
        params.set_abort_callback(between_graphs)
        params.set_encoder_begin_callback(lambda _context: not between_graphs())
        # The library skips input that is very short.
        samples = np.pad(window.samples, (0, max(0, SAMPLE_RATE - window.samples.size)))
        with governor.long_step(self._threads) as params.n_threads:
            status = native.whisper_full(self._context, params, samples, samples.size)
        if cancelled():
            return []
        if status != 0:
            raise WorkerError(
                "internal_error", f"whisper.cpp failed with status {status}", "See the server's log"
            )
        task.language = task.language or native.whisper_lang_str(native.whisper_full_lang_id(self._context))
        count = native.whisper_full_n_segments(self._context)
        return [self._segment(index, window, task.word_times) for index in range(count)]

    def _params(self, task: Task) -> Any:
        strategy = (
            native.WHISPER_SAMPLING_BEAM_SEARCH if self._beam_size > 1 else native.WHISPER_SAMPLING_GREEDY
        )
        params = native.whisper_full_default_params(strategy)
        params.beam_search = {"beam_size": self._beam_size, "patience": -1.0}
        params.print_progress = False
        # Nothing is carried from one window to the next, or from one caller to the next.
        params.no_context = True
        params.language, params.translate = task.language, task.translate
        params.temperature, params.token_timestamps = task.temperature, task.word_times
        if task.prompt:
            params.initial_prompt = task.prompt
        return params

    def _segment(self, index: int, window: Window, word_times: bool) -> pb.Segment:
        def seconds(ticks: int) -> float:
            return round(min(window.start_s + max(ticks, 0) / TICKS_PER_S, window.end_s), 3)

        context = self._context
        count = native.whisper_full_n_tokens(context, index)
        tokens = [native.whisper_full_get_token_data(context, index, place) for place in range(count)]
        tokens = [token for token in tokens if token.id < self._first_special]
        return pb.Segment(
            start_s=seconds(native.whisper_full_get_segment_t0(context, index)),
            end_s=seconds(native.whisper_full_get_segment_t1(context, index)),
            text=native.whisper_full_get_segment_text(context, index).decode(errors="replace"),
            tokens=[token.id for token in tokens],
            avg_logprob=fmean(token.plog for token in tokens) if tokens else None,
            no_speech_prob=_no_speech_prob(_address(context), index),
            window_start_s=window.start_s,
            words=self._words(tokens, seconds) if word_times else (),
        )

    def _words(self, tokens: Sequence[Any], seconds: Callable[[int], float]) -> list[pb.Word]:
        words: list[tuple[bytes, int, int]] = []
        for token in tokens:
            piece = native.whisper_token_to_bytes(self._context, token.id)
            text, start, _ = words.pop() if words and not piece.startswith(b" ") else (b"", token.t0, 0)
            words.append((text + piece, start, max(start, token.t1)))
        return [
            pb.Word(text=text.decode(errors="replace").strip(), start_s=seconds(start), end_s=seconds(end))
            for text, start, end in words
        ]


def _address(context: Any) -> int:
    """In the pinned bindings, the object's first slot points to a struct that holds only the C pointer."""
    wrapper = ctypes.c_size_t.from_address(id(context) + object.__basicsize__).value
    return ctypes.c_size_t.from_address(wrapper).value


def _open(weights: Path, use_gpu: bool) -> tuple[Any, str]:
    """The context and the log of its load. The bindings wrap a null context too, so only the log tells."""
    lines: list[str] = []
    problems: list[str] = []

    def record(level: int, text: str) -> None:
        log.info("%s", text.rstrip())
        lines.append(text)
        if level == ERROR or "no tensors loaded" in text:
            problems.append(text.partition(": ")[2].strip())

    params = native.whisper_context_default_params()
    params.use_gpu = use_gpu
    native.whisper_log_set(record)
    try:
        context = native.whisper_init_from_file_with_params(str(weights), params)
    except (MemoryError, RuntimeError, ValueError) as error:
        problems.append(f"its header is damaged ({error})")
    native.whisper_log_set(_log_trouble)
    report = "".join(lines)
    if not problems and weights.stat().st_size < _megabytes(r"model size", report) - MB / 100:
        problems.append("the file is cut off")
    if problems:
        raise WorkerError(
            "model_load_failed",
            f"whisper.cpp cannot load {weights}: {problems[0]}",
            "It needs a whole ggml Whisper file; `llamayard pull whisper-tiny` makes one",
        )
    return context, report


def _log_trouble(level: int, text: str) -> None:
    # Counting a prompt's tokens is logged as an error.
    if level in (WARNING, ERROR) and not text.startswith("whisper_tokenize"):
        log.warning("%s", text.rstrip())


def _measure(report: str) -> pb.Device:
    """What the library says that it allocated."""
    buffers = re.findall(r"(\S+) total size", report)
    return pb.Device(
        name=next((name for name in buffers if not name.startswith(("CPU", "AMX"))), "CPU"),
        weights_bytes=_megabytes(r"total size", report),
        kv_bytes=_megabytes(r"kv \w+ +size", report),
        compute_bytes=_megabytes(r"compute buffer \(\w+\)", report),
    )


def _megabytes(label: str, report: str) -> int:
    return round(sum(map(float, re.findall(rf"{label} *= *([\d.]+) MB", report))) * MB)
