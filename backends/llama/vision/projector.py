"""The mtmd library: it cuts a picture into tiles, and turns a tile into rows of the KV pool."""

import ctypes
import os
import weakref
from dataclasses import dataclass
from typing import Any, Final

from llama_cpp import mtmd_cpp

from backends.errors import WorkerError
from backends.llama.native import gpus, library
from backends.llama.native.context import Context
from backends.llama.native.failures import exit_if_fatal, load_failure
from backends.llama.native.heartbeat import Heartbeat
from backends.llama.native.model import Model
from backends.llama.options import count_option
from backends.llama.vision.pixels import refusal
from backends.protocol import worker_pb2 as pb
from backends.threads.governor import governor

# The bindings' annotations do not describe what ctypes accepts and returns.
mtmd: Any = mtmd_cpp

TOKEN_LIMITS: Final = ("image_min_tokens", "image_max_tokens")
_TEXT: Final = 0
# Pictures above any projector's limit. How near their tiles come to it depends on their proportions.
_LARGE_SIZES: Final = [(4096, height) for height in (4096, 3072, 2730, 2304, 2048, 1024)]


@dataclass(frozen=True, slots=True)
class Tile:
    chunk: int
    cells: int
    positions: int


class Tiling:
    """A picture as marker tokens and tiles. It owns the tiles' pixels, if they have any."""

    def __init__(self) -> None:
        self.pointer = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.pointer)

    def parts(self) -> list[list[int] | Tile]:
        count = mtmd.mtmd_input_chunks_size(self.pointer)
        return [_describe(mtmd.mtmd_input_chunks_get(self.pointer, index)) for index in range(count)]


def _describe(chunk: int) -> list[int] | Tile:
    if mtmd.mtmd_input_chunk_get_type(chunk) != _TEXT:
        return Tile(chunk, mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk))
    count = ctypes.c_size_t()
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value])


class Projector:
    def __init__(self, model: Model, spec: pb.ModelSpec, use_gpu: bool, ubatch: int) -> None:
        """`ubatch` is the most tokens that the model computes at once."""
        mtmd.mtmd_helper_log_set(library.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = use_gpu
        params.device = gpus.handle(spec.llama.main_device) if use_gpu else None
        params.print_timings = False
        self.heartbeat = Heartbeat()
        if not use_gpu:
            params.cb_eval = self.heartbeat.callback
        params.n_threads = self._threads = count_option(spec, "threads_batch", spec.threads or 1)
        if spec.llama.HasField("flash_attention"):
            params.flash_attn_type = int(spec.llama.flash_attention)
        self.warnings: list[str] = []
        # The options among TOKEN_LIMITS that are in effect.
        self.limits = {name: count_option(spec, name, 1) for name in TOKEN_LIMITS if name in spec.options}
        self._open(spec.llama.mmproj, model, params)
        # Such a picture's tokens all see each other, so computing them in parts would give other cells.
        is_non_causal = mtmd.mtmd_decode_use_non_causal(self._pointer, None)
        self.max_tile_cells: int | None = ubatch if is_non_causal else None
        if is_non_causal and max(self.limits.values(), default=0) > ubatch:
            name = max(self.limits, key=self.limits.__getitem__)
            self.warnings.append(
                f"{name} is {self.limits[name]}, but pictures get at most {ubatch} tokens: this model must "
                "compute each in one step. Raise both parameters.batch and the option n_ubatch"
            )
        if is_non_causal and (self.warnings or self._largest_tile() > ubatch):
            self.limits["image_max_tokens"] = min(self.limits.get("image_max_tokens", ubatch), ubatch)
            if "image_min_tokens" in self.limits:
                # A small picture is rounded up past the minimum, and must still fit.
                self.limits["image_min_tokens"] = min(self.limits["image_min_tokens"], ubatch // 2)
            self.close()
            self._open(spec.llama.mmproj, model, params)

    def _largest_tile(self) -> int:
        parts = (part for size in _LARGE_SIZES for part in self.cut(size).parts())
        return max(part.cells for part in parts if isinstance(part, Tile))

    def _open(self, path: str, model: Model, params: Any) -> None:
        for name, count in self.limits.items():
            setattr(params, name, count)
        with library.captured_log() as self.log:
            self._pointer = mtmd.mtmd_init_from_file(os.fsencode(path), model.pointer, params)
        if not self._pointer:
            cause = load_failure(f"the projector {path}", self.log).cause.partition("\n")[0]
            raise WorkerError("model_load_failed", cause, "Name the mmproj file made for these weights")
        if not mtmd.mtmd_support_vision(self._pointer):
            raise WorkerError("model_load_failed", f"{path} cannot read pictures", "Name another mmproj file")

    def cut(self, size: tuple[int, int], rgb: bytes | None = None) -> Tiling:
        """Any thread may call it. Without `rgb` it is quick, and the tiles can only be counted."""
        pixels = ctypes.cast(rgb, ctypes.POINTER(ctypes.c_uint8)) if rgb else None  # type: ignore[arg-type]
        bitmap = mtmd.mtmd_bitmap_init(*size, pixels)
        tiling, part = Tiling(), ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
        code = mtmd.mtmd_tokenize_from_parts(self._pointer, tiling.pointer, ctypes.pointer(part), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if code:
            raise refusal(f"The projector cannot take a picture of {size[0]} x {size[1]}", "Resize it")
        return tiling

    def compute(self, tile: Tile, context: Context, slot: int, position: int) -> None:
        with governor.long_step(self._threads):
            code = mtmd.mtmd_encode_chunk(self._pointer, tile.chunk)
        with context.step(context.batch_threads):
            code = code or mtmd.mtmd_helper_decode_image_chunk(
                self._pointer,
                context.pointer,
                tile.chunk,
                mtmd.mtmd_get_output_embd(self._pointer),
                position,
                slot,
                context.shape.tokens,
                ctypes.byref(ctypes.c_int32()),
                mtmd.mtmd_helper_post_decode_callback(),
                None,
            )
        exit_if_fatal(code)
        if code:
            raise WorkerError(
                "internal_error",
                f"llama.cpp could not compute a picture (code {code})",
                "See the worker's log; if memory ran out, lower the option image_max_tokens",
            )

    def close(self) -> None:
        mtmd.mtmd_free(self._pointer)
