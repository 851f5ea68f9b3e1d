"""Which type each tensor is stored in, and the way to a file of the quantisation asked for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Final

from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from backends.convert import native
from backends.convert.output import Progress, scratch, write_gguf
from backends.convert.tensors import Encoded, Tensor, encoded

# These use one type for every matrix, so they are written in one pass.
_DIRECT: Final = ("f32", "f16", "bf16", "q8_0")
# llama.cpp adds these to activations, or convolves with them, in f32.
_ALWAYS_F32: Final = ("position_embd.", "token_types.", "cls.", "v.position_embd.", "v.patch_embd.")


def file_type(quantization: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"]


def write_model(
    path: Path, header: GGUFWriter, tensors: Mapping[str, Tensor], quantization: str, progress: Progress
) -> None:
    if quantization in _DIRECT:
        header.add_file_type(file_type(quantization))
        write_gguf(path, header, encode_all(tensors, GGMLQuantizationType[quantization.upper()]), progress)
        native.verify(path)
        return
    # Going from bf16 through f16 would round twice.
    has_bf16 = any(tensor.stored_as == GGMLQuantizationType.BF16 for tensor in tensors.values())
    with scratch(path, "full") as full:
        write_model(full, header, tensors, "bf16" if has_bf16 else "f16", progress)
        native.quantize(full, path, file_type(quantization), progress)


def encode_all(tensors: Mapping[str, Tensor], matrices: GGMLQuantizationType) -> dict[str, Encoded]:
    def type_of(name: str, tensor: Tensor) -> GGMLQuantizationType:
        return GGMLQuantizationType.F32 if len(tensor.shape) < 2 or name.startswith(_ALWAYS_F32) else matrices

    return {name: encoded(tensor, type_of(name, tensor)) for name, tensor in tensors.items()}
