"""How pictures are represented in a sequence of tokens.

Each KV cell of a picture appears in the sequence as a negative pseudo-token derived from the picture's hash.
The prefix cache can then compare pictures in the same way as text.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from backends.llama.native.context import Context
from backends.prompt.contract import Picture


class ImageChunk(Protocol):
    """An image chunk of llama.cpp's mtmd: rows of embeddings that are computed together."""

    @property
    def pseudo_tokens(self) -> Sequence[int]:
        """One negative 64-bit number for each cell."""

    @property
    def positions(self) -> int:
        """How far the chunk moves the position, which need not be its number of cells."""


class VisionEncoder(Protocol):
    @property
    def log(self) -> Sequence[str]:
        """What llama.cpp logged as it loaded the projector."""

    @property
    def warnings(self) -> Sequence[str]: ...

    @property
    def beats(self) -> int:
        """Rises while a chunk is computed, which can take longer than a step may."""

    def cost(self, picture: Picture) -> int: ...

    def expand(self, picture: Picture) -> Sequence[int | ImageChunk]:
        """Marker tokens and image chunks, which take `cost` cells in all. Any thread may call it."""

    def decode(self, chunk: ImageChunk, context: Context, slot: int, position: int) -> None:
        """Compute the chunk into the KV pool, on the engine's thread."""


class Layout:
    """The image chunks of one prompt, by the index of their first cell."""

    def __init__(self, image_chunks: Mapping[int, ImageChunk]) -> None:
        self.image_chunks = image_chunks

    def position(self, index: int) -> int:
        if not self.image_chunks:
            return index
        before = (chunk for start, chunk in self.image_chunks.items() if start < index)
        return index - sum(len(chunk.pseudo_tokens) - chunk.positions for chunk in before)

    def boundary(self, index: int) -> int:
        """Return the nearest index at or before this one that is not inside a chunk."""
        for start, chunk in self.image_chunks.items():
            if start < index < start + len(chunk.pseudo_tokens):
                return start
        return index


def flatten(items: Sequence[int | Picture], vision: VisionEncoder | None) -> tuple[list[int], Layout]:
    tokens: list[int] = []
    image_chunks: dict[int, ImageChunk] = {}
    for item in items:
        if isinstance(item, int):
            tokens.append(item)
            continue
        if vision is None:
            raise RuntimeError("a picture reached a model that has no projector")
        for part in vision.expand(item):
            if isinstance(part, int):
                tokens.append(part)
            else:
                image_chunks[len(tokens)] = part
                tokens += part.pseudo_tokens
    return tokens, Layout(image_chunks)
