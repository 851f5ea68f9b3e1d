"""The mtmd library: it cuts a picture into tiles, and turns a tile into rows of the KV pool."""

import ctypes
import os
import weakref
from dataclasses import dataclass
from typing import Any, Final

from llama_cpp import mtmd_cpp

from backends.errors import WorkerError
from backends.llama.native import library
from backends.llama.native.context import Context
from backends.llama.native.failures import exit_if_fatal, load_failure
from backends.llama.native.heartbeat import Heartbeat
from backends.llama.native.model import Model
from backends.llama.options import count_option
from backends.llama.vision.pixels import refusal
from backends.protocol import worker_pb2 as pb

# The bindings' annotations do not describe what ctypes accepts and returns.
mtmd: Any = mtmd_cpp

TOKEN_LIMITS: Final = ("image_min_tokens", "image_max_tokens")
_TEXT: Final = 0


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
    def __init__(self, model: Model, spec: pb.ModelSpec, use_gpu: bool) -> None:
        mtmd.mtmd_helper_log_set(library.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = use_gpu
        params.print_timings = False
        self.heartbeat = Heartbeat()
        if not use_gpu:
            params.cb_eval = self.heartbeat.callback
        params.n_threads = count_option(spec, "threads_batch", spec.threads or 1)
        if spec.llama.HasField("flash_attention"):
            params.flash_attn_type = int(spec.llama.flash_attention)
        for name in TOKEN_LIMITS:
            if name in spec.options:
                setattr(params, name, count_option(spec, name, 1))
        path = spec.llama.mmproj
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
        code = mtmd.mtmd_encode_chunk(self._pointer, tile.chunk) or mtmd.mtmd_helper_decode_image_chunk(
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
