"""A device as llama.cpp sees it. The gateway imports this, so it loads no native code."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int
    # A GPU whose memory is the machine's RAM.
    shares_ram: bool = False
