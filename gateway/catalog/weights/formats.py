"""Identifies a weights file by its first bytes, and says why it would not load."""

import os
import shlex
import struct
from pathlib import Path
from typing import Final

from gateway.catalog.weights.gguf import GgufFacts, read_facts
from gateway.errors import YardError, is_out_of_descriptors

SUFFIXES: Final = (".gguf", ".bin", ".ggml", ".onnx", ".safetensors", ".ckpt")
# Where the image engine of 2023 kept its files.
NCNN_FOLDER: Final = "stablediffusion_assets"
NCNN_CAUSE: Final = "of 2023 is not supported: its ncnn files cannot load"
NCNN_REMEDY: Final = "Name a .safetensors, .ckpt or GGUF checkpoint in parameters.model"
_DIFFUSION: Final = frozenset(("flux", "sd1", "sd3", "sdxl", "wan", "qwen_image", "lumina2", "ltxv"))
OLLAMA_ONLY_REMEDY: Final = "Get the same model from Hugging Face, with `llamayard pull owner/repo:Q4_K_M`"
# llama.cpp has these models under other names and with other tensors, or not at all.
_OLLAMA_ARCHITECTURES: Final = frozenset(
    ("gptoss", "mllama", "qwen25vl", "olmo3", "deepseekocr", "glm4moelite", "glmocr", "nemotron_h_omni")
)
_DROPPED: Final = {"gptj": "GPT-J", "rwkv": "RWKV 4", "rwkv4": "RWKV 4", "rwkv5": "RWKV 5"}
# Magic numbers in the byte order that they have on disk.
_OLD_FORMATS: Final = {
    b"lmgg": "an unversioned GGML file",
    b"fmgg": "a GGMF file (GGML, early 2023, or rwkv.cpp)",
    b"tjgg": "a GGJT file (GGML, 2023)",
    b"algg": "a GGLA file (a GGML LoRA adapter)",
    b"ccgg": "a GGCC file (GGML for Falcon)",
}
_POOLING_RANK: Final = 4
_AGAIN: Final = "Delete it and download it again"
_GET_GGUF: Final = "Get the model as GGUF, with `llamayard pull`"


def backend_of(path: Path) -> str:
    """The backend that a file is for: by its bytes if it is there, else by its name."""
    head, suffix = _head(path), path.suffix.lower()
    if head.startswith(b"GGUF"):
        return "diffusion" if (facts := facts_of(path)) and _is_diffusion(facts) else "llama"
    if _is_whisper(head) or (not head and "whisper" in path.name.lower() and suffix == ".bin"):
        return "whisper"
    return {".onnx": "piper", ".safetensors": "diffusion", ".ckpt": "diffusion"}.get(suffix, "llama")


def facts_of(path: Path) -> GgufFacts | None:
    try:
        return read_facts(path)
    except YardError:
        return None


def is_weights(path: Path) -> bool:
    """By its name, or by its first bytes."""
    return path.suffix.lower() in SUFFIXES or _head(path)[:4] in (b"GGUF", *_OLD_FORMATS)


def is_projector(facts: GgufFacts) -> bool:
    return facts.architecture == "clip" or facts.metadata.get("general.type") == "mmproj"


def is_accessory(facts: GgufFacts) -> bool:
    """Whether the file only adds to a model, as a projector or an adapter does."""
    return is_projector(facts) or facts.metadata.get("general.type") in ("adapter", "imatrix")


def is_reranker(facts: GgufFacts) -> bool:
    return facts.number("pooling_type") == _POOLING_RANK or "cls" in facts.tensor_groups


def is_embedder(facts: GgufFacts) -> bool:
    return facts.is_encoder or bool(facts.number("pooling_type"))


def ollama_only(architecture: str, tensor_groups: frozenset[str] = frozenset()) -> str:
    """What shows that a GGUF was made for Ollama's own engine, as the end of a sentence; or else ""."""
    if architecture in _OLLAMA_ARCHITECTURES:
        return f"has the architecture {architecture!r}, which only Ollama's own engine loads"
    if "blk" in tensor_groups and tensor_groups & {"v", "mm", "a"}:
        return "holds its vision or audio tensors beside the text model's, which only Ollama's engine loads"
    return ""


def old_format(path: Path) -> str | None:
    """The name of the format from before GGUF that a language model's file has."""
    head = _head(path)
    return None if _is_whisper(head) else _OLD_FORMATS.get(head[:4])


def is_named_ggml(name: str) -> bool:
    """Guess from its name whether a language model that is not downloaded yet is a 2023 GGML file."""
    return "ggml" in Path(name).name.lower() and not name.lower().endswith(".gguf")


def problem(path: Path) -> YardError | None:
    """Why no backend could load `path`, if that shows without loading it."""
    cause, remedy = _problem(path) or ("", "")
    return YardError("model_load_failed", cause, remedy) if cause else None


def _problem(path: Path) -> tuple[str, str] | None:
    if path.name == NCNN_FOLDER or (os.path.isdir(path) and any(path.glob("*.param"))):
        return f"{path}: the backend 'stablediffusion' {NCNN_CAUSE}", NCNN_REMEDY
    if os.path.isdir(path):
        return f"{path} is a folder, not a weights file", "Name the file, or run `llamayard convert` on it"
    if os.path.islink(path) and not os.path.exists(path):
        return (
            f"The weights file {path} is missing: it is a link to {os.readlink(path)}, which has gone",
            "Put that file back or mount its disk; or run `llamayard rm`, and import or pull the model again",
        )
    if not os.path.isfile(path):
        return f"The weights file {path} is missing", "Download it, or correct its name in the config"
    if not os.access(path, os.R_OK):
        return f"The user with id {os.getuid()} may not read {path}", "Change its permissions"
    if not (head := _head(path)):
        return f"{path} is empty", _AGAIN
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the weights", "Run `git lfs pull`, or download the file"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return f"{path} is an HTML page, not weights", "Download it from the file's own link, not its page"
    if head.startswith(b"tjgg"):
        return _ggjt_problem(path, head)
    if name := old_format(path):
        return f"{path} is {name}, which llama.cpp no longer reads", _GET_GGUF
    if head.startswith(b"GGUF") or (path.suffix.lower() == ".gguf" and not _is_whisper(head)):
        return _gguf_problem(path)
    return None


def _ggjt_problem(path: Path, head: bytes) -> tuple[str, str]:
    version = int.from_bytes(head[4:8], "little")
    if version != 3:
        return f"{path} is a GGJT v{version} file (GGML, before May 2023), which cannot load", _GET_GGUF
    return (
        f"{path} is a GGJT v3 (ggmlv3) file from 2023, and llama.cpp now reads only GGUF",
        f"Run `llamayard convert {shlex.quote(str(path))}`, then name the new file in parameters.model",
    )


def _gguf_problem(path: Path) -> tuple[str, str] | None:
    try:
        facts = read_facts(path)
    except YardError as error:
        return error.cause, error.remedy
    if fault := ollama_only(facts.architecture, facts.tensor_groups):
        return f"{path} {fault}", OLLAMA_ONLY_REMEDY
    if family := _DROPPED.get(facts.architecture):
        cause = f"{path} is a {family} model, and llama.cpp has dropped that architecture"
        return cause, "Use another model" + ("; RWKV 6 and 7 run" if "RWKV" in family else "")
    return None


def _is_diffusion(facts: GgufFacts) -> bool:
    parts = {"first_stage_model", "cond_stage_model", "double_blocks", "joint_blocks"}
    is_unnamed_checkpoint = not facts.architecture and "model" in facts.tensor_groups
    return facts.architecture in _DIFFUSION or bool(parts & facts.tensor_groups) or is_unnamed_checkpoint


def _is_whisper(head: bytes) -> bool:
    """Whisper shares its magic number with the oldest language models; its count of mel bands differs."""
    return head.startswith(b"lmgg") and len(head) >= 48 and struct.unpack_from("<i", head, 40)[0] in (80, 128)


def _head(path: Path) -> bytes:
    try:
        if not os.path.isfile(path):
            return b""
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return b""
