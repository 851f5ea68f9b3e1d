"""What an install tells those who watch it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Phase = Literal[
    "resolving", "checked", "warning", "downloading", "verifying", "unpacking", "converting", "writing", "done"
]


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
    # How far a conversion is.
    fraction: float = 0.0


Report = Callable[[Progress], None]


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"
