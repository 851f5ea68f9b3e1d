"""A `VisionEncoder` on a projector. A picture whose cells are cached is never scaled or encoded again."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.llama.native.context import Context
from backends.llama.native.model import Model
from backends.llama.pictures import ImageChunk
from backends.llama.vision import pixels
from backends.llama.vision.projector import TOKEN_LIMITS, Projector, Tile, Tiling
from backends.prompt.contract import Picture
from backends.protocol import worker_pb2 as pb


@dataclass
class _Source:
    """What the image chunks of one picture share. It has tiles only while they are being computed."""

    data: bytes
    last_index: int
    tiling: Tiling | None = None


@dataclass(frozen=True, slots=True, eq=False)
class _ImageChunk:
    pseudo_tokens: Sequence[int]
    positions: int
    source: _Source
    index: int


class ProjectorEncoder:
    def __init__(self, projector: Projector, spec: pb.ModelSpec) -> None:
        self._projector = projector
        self.log, self.warnings = projector.log, projector.warnings
        self._max_pixels = spec.llama.max_image_pixels or 2**63
        # Saved cache outlives the worker, and another projector gives the same picture other cells.
        file = os.stat(spec.llama.mmproj)
        limits = {name: str(count) for name, count in projector.limits.items()}
        self._identity = repr((file.st_size, file.st_mtime_ns, *map(limits.get, TOKEN_LIMITS))).encode()

    @property
    def beats(self) -> int:
        """Rises while a tile is being computed."""
        return self._projector.heartbeat.beats

    def cost(self, picture: Picture) -> int:
        parts = self._projector.cut(pixels.upright_size(picture.data, self._max_pixels)).parts()
        return sum(part.cells if isinstance(part, Tile) else len(part) for part in parts)

    def expand(self, picture: Picture) -> list[int | ImageChunk]:
        # Decoding it here refuses a damaged file before the request is accepted.
        parts = self._projector.cut(pixels.upright_rgb(picture.data, self._max_pixels).size).parts()
        image_hash = hashlib.sha256(self._identity + picture.data).digest()
        tiles = [index for index, part in enumerate(parts) if isinstance(part, Tile)]
        source = _Source(picture.data, max(tiles, default=0))
        items: list[int | ImageChunk] = []
        for index, part in enumerate(parts):
            if isinstance(part, Tile):
                self._check_size(part)
                items.append(
                    _ImageChunk(_pseudo_tokens(image_hash, index, part.cells), part.positions, source, index)
                )
            else:
                items += part
        return items

    def decode(self, chunk: ImageChunk, context: Context, slot: int, position: int) -> None:
        assert isinstance(chunk, _ImageChunk)
        source = chunk.source
        if source.tiling is None:
            image = pixels.upright_rgb(source.data, self._max_pixels)
            source.tiling = self._projector.cut(image.size, image.tobytes())
        tile = source.tiling.parts()[chunk.index]
        assert isinstance(tile, Tile) and tile.cells == len(chunk.pseudo_tokens)
        self._projector.compute(tile, context, slot, position)
        if chunk.index == source.last_index:
            source.tiling = None

    def _check_size(self, tile: Tile) -> None:
        """The cap does not hold for a projector of fixed size, nor for every shape of picture."""
        if (most := self._projector.max_tile_cells) and tile.cells > most:
            raise pixels.refusal(
                f"The picture takes {tile.cells} tokens that must be computed at once; a step holds {most}",
                "Resize it, or raise both parameters.batch and the option n_ubatch",
            )

    def close(self) -> None:
        self._projector.close()


def open_vision(model: Model, spec: pb.ModelSpec, use_gpu: bool, ubatch: int) -> ProjectorEncoder:
    return ProjectorEncoder(Projector(model, spec, use_gpu, ubatch), spec)


def _pseudo_tokens(image_hash: bytes, index: int, cells: int) -> list[int]:
    drawn = np.frombuffer(hashlib.shake_256(b"%b%d" % (image_hash, index)).digest(8 * cells), "<u8")
    return [-1 - value for value in (drawn >> 1).tolist()]
