"""How pictures sit in a sequence of tokens.

Each cell of a picture stands in the sequence as a negative number drawn from the picture's digest.
The prefix tree and the saved cache then compare pictures as they compare text.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from backends.llama.native.context import Context
from backends.prompt.contract import Picture


class Patch(Protocol):
    """A run of embedding rows that is computed in one go, and never split."""

    @property
    def pseudo_tokens(self) -> Sequence[int]:
        """One negative 64-bit number for each cell."""

    @property
    def positions(self) -> int:
        """How far the patch moves the position, which need not be its number of cells."""


class VisionEncoder(Protocol):
    @property
    def log(self) -> Sequence[str]:
        """What llama.cpp logged as it loaded the projector."""

    @property
    def beats(self) -> int:
        """Rises while a patch is computed, which can take longer than a step may."""

    def cost(self, picture: Picture) -> int: ...

    def expand(self, picture: Picture) -> Sequence[int | Patch]:
        """Marker tokens and patches, which take `cost` cells in all. Any thread may call it."""

    def decode(self, patch: Patch, context: Context, slot: int, position: int) -> None:
        """Compute the patch into the KV pool, on the engine's thread."""


class Layout:
    """The patches of one prompt, by the index of their first cell."""

    def __init__(self, patches: Mapping[int, Patch]) -> None:
        self.patches = patches

    def position(self, index: int) -> int:
        if not self.patches:
            return index
        before = (patch for start, patch in self.patches.items() if start < index)
        return index - sum(len(patch.pseudo_tokens) - patch.positions for patch in before)

    def boundary(self, index: int) -> int:
        """The nearest index at or before this one that is not inside a patch."""
        for start, patch in self.patches.items():
            if start < index < start + len(patch.pseudo_tokens):
                return start
        return index


def flatten(items: Sequence[int | Picture], vision: VisionEncoder | None) -> tuple[list[int], Layout]:
    tokens: list[int] = []
    patches: dict[int, Patch] = {}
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
                patches[len(tokens)] = part
                tokens += part.pseudo_tokens
    return tokens, Layout(patches)
