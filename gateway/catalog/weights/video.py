"""Recognises video models, which the diffusion library loads but draws no picture with."""

import os
from pathlib import Path
from typing import Final

from gateway.catalog.weights import formats
from gateway.errors import is_out_of_descriptors

CAUSE: Final = "a video model, and the diffusion backend only makes images"
REMEDY: Final = "Use an image model"
_ARCHITECTURES: Final = ("wan", "ltxv")
# Parts of tensor names: of Wan, LTX-Video and Stable Video Diffusion.
_TENSORS: Final = (b"blocks.0.cross_attn.norm_k.weight", b"patchify_proj.weight", b"time_mixer.mix_factor")
# Both GGUF and safetensors list their tensors by name within this.
_HEADER_BYTES: Final = 2 << 20


def is_video(path: Path) -> bool:
    """`path` is a file for the diffusion backend."""
    if not os.path.isfile(path):
        return False
    if (facts := formats.facts_of(path)) and facts.architecture in _ARCHITECTURES:
        return True
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return False
    return any(name in header for name in _TENSORS)
