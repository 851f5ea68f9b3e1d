"""stable-diffusion.cpp's C API. The bindings' own class cannot cancel, and loads files named in a prompt."""

import ctypes
import logging
import re
from collections.abc import Callable
from typing import Any

import stable_diffusion_cpp.stable_diffusion_cpp as sd
from PIL import Image

from backends.base import Progress
from backends.protocol import worker_pb2 as pb
from backends.threads.governor import governor

# The library's log levels.
WARNING, ERROR = 2, 3
MIB = 1024**2

log = logging.getLogger(__name__)

_AbortCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
_free = ctypes.CDLL(None).free


def _unbound(name: str, result: Any, *arguments: Any) -> Any:
    """A function that the library exports and the bindings leave out."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, sd._lib))


def _names(function: str) -> list[str]:
    """An enum's names in order. Past its end, the library answers NONE."""
    name = _unbound(function, ctypes.c_char_p, ctypes.c_int)
    return [text for index in range(64) if (text := name(index).decode()) != "NONE"]


def _defaults(structure: Any, function: str) -> Any:
    params = structure()
    _unbound(function, None, ctypes.c_void_p)(ctypes.byref(params))
    return params


SAMPLERS = _names("sd_sample_method_name")
SCHEDULERS = _names("sd_scheduler_name")


def load_params() -> Any:
    params = _defaults(sd.sd_ctx_params_t, "sd_ctx_params_init")
    # By default the weights are dropped after one picture.
    params.free_params_immediately = False
    return params


def draw_params() -> Any:
    return _defaults(sd.sd_img_gen_params_t, "sd_img_gen_params_init")


class Failure(Exception):
    """The library refused; the text is the first error that it logged."""


class Pipeline:
    """One to a process, since the library's callbacks are global."""

    def __init__(self, params: Any, progress: Progress) -> None:
        self.warnings: list[str] = []
        self._threads: int = params.n_threads
        self._errors: list[str] = []
        self._load_log: list[str] | None = []
        self._on_step: Callable[[int, int], object] = lambda done, total: progress(
            "loading weights", done / max(total, 1)
        )
        self._should_stop: Callable[[], bool] = lambda: False
        # The library keeps bare pointers to these.
        self._callbacks = (
            sd.sd_log_callback(lambda level, text, _data: self._record(level, text)),
            sd.sd_progress_callback(lambda done, total, _time, _data: self._on_step(done, total)),
            _AbortCallback(lambda _data: self._should_stop()),
        )
        sd.sd_set_log_callback(self._callbacks[0], None)
        sd.sd_set_progress_callback(self._callbacks[1], None)
        self._context = sd.new_sd_ctx(ctypes.pointer(params))
        # A part that does not load is only a warning to the library, which then draws without it.
        broken = [warning for warning in self.warnings if re.fullmatch(r"loading .* failed", warning)]
        if not self._context or broken:
            raise Failure(next(iter(broken + self._errors), "it gave no reason"))
        # It goes on after this warning too, and crashes at the first picture.
        if any("No text encoders" in warning for warning in self.warnings):
            raise Failure("it has no text encoder")
        if not sd.sd_ctx_supports_image_generation(self._context):
            raise Failure("it is a video model")
        self.devices = self._measure("\n".join(self._load_log or ()))
        self._load_log = None

    def draw(self, params: Any, cancelled: Callable[[], bool], on_step: Callable[[], object]) -> Image.Image:
        """Blocks. On the CPU, `cancelled` is asked after every tensor operation. Raises Failure."""
        sampling = False

        def step(_done: int, _total: int) -> None:
            nonlocal sampling
            sampling = True
            governor.adapt()
            on_step()

        # The text encoders assert that they succeed, so they are left to finish.
        self._on_step, self._should_stop = step, lambda: cancelled() and sampling
        self._errors.clear()
        with governor.long_step(self._threads):
            pictures = sd.generate_image(self._context, ctypes.pointer(params))
        if not pictures:
            raise Failure(next(iter(self._errors), "it gave no reason"))
        picture = pictures[0]
        pixels = ctypes.string_at(picture.data, picture.width * picture.height * picture.channel)
        image = Image.frombytes(
            "RGBA" if picture.channel == 4 else "RGB", (picture.width, picture.height), pixels
        )
        _free(picture.data)
        _free(pictures)
        return image

    def _measure(self, report: str) -> list[pb.Device]:
        """Add up the weight buffers that the library allocated, and hook its CPU backend."""
        # The API has no way to stop a picture, but ggml has, given the backend. In the pinned version
        # the context's first member points to an object whose first member is that backend.
        pointer = ctypes.POINTER(ctypes.c_void_p)
        backend = ctypes.cast(ctypes.cast(self._context, pointer)[0], pointer)[0]
        name = _unbound("ggml_backend_name", ctypes.c_char_p, ctypes.c_void_p)(backend).decode()
        if name == "CPU":
            arguments = (ctypes.c_void_p, _AbortCallback, ctypes.c_void_p)
            _unbound("ggml_backend_cpu_set_abort_callback", None, *arguments)(
                backend, self._callbacks[2], None
            )
        devices = {name: pb.Device(name=name)}
        for size, memory in re.findall(r"params backend buffer size = *([\d.]+) MB\((V?RAM)\)", report):
            where = name if memory == "VRAM" else "CPU"
            devices.setdefault(where, pb.Device(name=where)).weights_bytes += round(float(size) * MIB)
        return list(devices.values())

    def _record(self, level: int, text: bytes) -> None:
        # Each line starts with the source file and line that wrote it.
        line = text.decode(errors="replace").partition(" - ")[2].strip()
        if level == ERROR:
            self._errors.append(line)
        if self._load_log is not None:
            self._load_log.append(line)
            if level == WARNING:
                self.warnings.append(line)
        # After the load, the lower levels quote the prompt, which must stay out of crash reports.
        if self._load_log is not None or level == ERROR:
            log.info("%s", line)
