"""Hugging Face repositories: which of their files make a model."""

import re
from dataclasses import dataclass, replace
from typing import Any, Final
from urllib.parse import unquote

from backends.convert import support
from gateway.catalog.weights.gguf import part_names
from gateway.errors import YardError
from gateway.gallery.resolve import gguf_choice
from gateway.gallery.resolve.gguf_choice import Choice
from gateway.gallery.resolve.hub_listing import Listing, listing_of, read_json
from gateway.gallery.resolve.plan import Artifacts, Conversion, File
from gateway.net import uris
from gateway.settings import Settings

_REFERENCE: Final = re.compile(
    r"(?:(?:huggingface|hf)://|(?:https://)?(?:huggingface|hf)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/tree/(?P<tree>[\w.-]+))?/?"
    r"(?::(?P<tag>[\w.-]+))?(?:@(?P<revision>\w[\w./%-]*))?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Reference:
    repository: str
    # A quantisation, or a GGUF file's name.
    tag: str = ""
    revision: str = "main"

    @property
    def default_name(self) -> str:
        stem = re.sub(r"[-_.]gguf$", "", self.repository.partition("/")[2].lower())
        return f"{stem}-{self.tag.removesuffix('.gguf')}" if self.tag else stem


@dataclass(frozen=True)
class Weights:
    artifacts: Artifacts
    # The keys that make a config use them.
    config: dict[str, Any]
    warning: str = ""


def parse(text: str) -> Reference | None:
    """Read `owner/repo:Q4_K_M@revision`, bare or as a URI."""
    match = _REFERENCE.fullmatch(text.strip())
    if not match or uris.ends_in_file(match["revision"] or ""):
        return None
    tag, revision = (match["tag"] or "").lower(), unquote(match["revision"] or match["tree"] or "main")
    return Reference(match["repository"], tag * (tag != "latest"), revision)


async def weights(
    reference: Reference, stem: str, settings: Settings, with_projector: bool = True
) -> Weights:
    """A ready-made GGUF if the repository has the one asked for, or else a conversion."""
    listing = await listing_of(reference.repository, reference.revision, settings)
    files = listing.files
    if choice := gguf_choice.choose(files, reference.tag):
        found = _ready_made(choice if with_projector else Choice(choice.parts), stem, listing)
    elif support.is_checkpoint(files):
        found = await _converted(reference, stem, files, settings)
    elif models := gguf_choice.models(files):
        known = ", ".join(sorted({gguf_choice.quantization(name).upper() or name for name in models}))
        cause = f"{reference.repository} has no GGUF file for {reference.tag.upper()}"
        raise _lacking(listing, YardError("model_not_found", cause, f"Choose one of {known}"))
    else:
        cause = f"{reference.repository} holds neither a GGUF model nor config.json with model.safetensors"
        remedy = "Name a repository that does, or one file by its URL"
        raise _lacking(listing, YardError("invalid_request", cause, remedy))
    if not listing.failure:
        return found
    warning = (
        f"{listing.failure.cause}, so only the Hugging Face cache's files of {reference.repository} are used"
    )
    return replace(found, warning=warning)


def _lacking(listing: Listing, error: YardError) -> YardError:
    """What the cache lacks, the repository may have."""
    if not (failure := listing.failure):
        return error
    cause = f"{failure.cause}, and as far as the Hugging Face cache shows, {error.cause}"
    return YardError(failure.code, cause, f"{error.remedy}. Otherwise: {failure.remedy}")


def _ready_made(choice: Choice, stem: str, listing: Listing) -> Weights:
    parts = choice.parts
    if missing := [part for part in parts if part not in listing.files]:
        cause = f"{listing.repository} lacks {missing[0]}, a part of the split file"
        raise _lacking(listing, YardError("download_failed", cause, "Choose another quantisation"))
    names = part_names(stem, len(parts))
    files = [_renamed(listing.files[part], name) for part, name in zip(parts, names, strict=True)]
    config: dict[str, Any] = {"parameters": {"model": files[0].filename}}
    if choice.projector:
        files.append(_renamed(listing.files[choice.projector], f"{stem}.mmproj.gguf"))
        config["mmproj"] = files[-1].filename
    return Weights(Artifacts(files), config)


def _renamed(file: File, filename: str) -> File:
    return File(filename, file.url, file.policy, file.sha256, file.size_bytes, is_name_generated=True)


async def _converted(
    reference: Reference, stem: str, listing: dict[str, File], settings: Settings
) -> Weights:
    quantize = reference.tag or "f16"
    if quantize not in support.QUANTIZATIONS:
        cause = f"{reference.repository} must be converted, and {quantize!r} is not a quantisation for that"
        raise YardError("invalid_request", cause, f"Choose one of {', '.join(support.QUANTIZATIONS)}")
    described = await read_json(listing["config.json"], settings)
    if reason := support.refusal(described if isinstance(described, dict) else {}):
        remedy = "Pull a ready-made GGUF of this model instead, as owner/repo:Q4_K_M"
        raise YardError("invalid_request", f"{reference.repository} cannot be converted. {reason}", remedy)
    family, kind = support.family(described), support.kind(described)
    snapshot = tuple(listing[name] for name in support.wanted_files(listing))
    stored_bits = 16 if "16" in str(described.get("dtype") or described.get("torch_dtype")) else 32
    bits = int(re.findall(r"\d+", quantize)[0]) + 0.8 * ("q" in quantize)
    conversion = Conversion(
        # whisper.cpp's format is not GGUF.
        filename=f"{stem}.bin" if family == "whisper" else f"{stem}.gguf",
        source=f"{reference.repository}@{reference.revision}:{quantize}",
        quantize=quantize,
        snapshot=snapshot,
        size_bytes=int(sum(file.size_bytes for file in snapshot) * bits / stored_bits),
        mmproj=f"{stem}.mmproj.gguf" if family == "smolvlm" else "",
    )
    config: dict[str, Any] = {"backend": "whisper" if family == "whisper" else "llama"}
    config |= {"embeddings": {"embeddings": True}, "rerank": {"reranking": True}}.get(kind, {})
    config |= {"mmproj": conversion.mmproj} if conversion.mmproj else {}
    return Weights(Artifacts([], [conversion]), config | {"parameters": {"model": conversion.filename}})
