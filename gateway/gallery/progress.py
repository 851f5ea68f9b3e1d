"""The progress reports of an install."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Phase = Literal[
    "resolving", "checked", "warning", "waiting", "downloading", "verifying", "unpacking", "converting",
    "quantizing", "writing", "done",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Progress:
    phase: Phase
    # For "done", the model's name.
    file: str = ""
    # The file's SHA-256 in hex, where it is known.
    digest: str = ""
    completed_bytes: int = 0
    # Zero when the host does not say.
    total_bytes: int = 0
    message: str = ""
    # How much of a conversion is done, from 0 to 1.
    fraction: float = 0.0

    @property
    def share(self) -> float:
        """How much of this step is done, from 0 to 1; zero if its end is not known."""
        return self.completed_bytes / self.total_bytes if self.total_bytes else self.fraction


Report = Callable[[Progress], None]
