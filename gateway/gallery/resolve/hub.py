"""Hugging Face repositories: which of their files make a model."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Final
from urllib.parse import quote

from backends.convert import support
from gateway.catalog.weights.gguf import plain_stem, split_parts
from gateway.errors import YardError
from gateway.gallery.resolve.plan import Artifacts, Conversion, File
from gateway.net import uris
from gateway.net.fetch import Fetcher, Refused
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings

MAX_PAGES: Final = 50
MAX_JSON_BYTES: Final = 16 * 1024**2
# With no quantisation named, the first of these that the repository has.
PREFERRED: Final = ("q4_k_m", "q4_k_s", "q4_0", "mxfp4", "q5_k_m", "q6_k", "q8_0", "f16", "bf16", "f32")
# The operator chose the hub, so its URLs may be private even when a client names the repository.
_HUB_POLICY: Final = UrlPolicy(local_files=False, private_hosts=True)
_REFERENCE: Final = re.compile(
    r"(?:(?:huggingface|hf)://|(?:https://)?(?:huggingface|hf)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/tree/(?P<tree>[\w.-]+))?/?"
    r"(?::(?P<tag>[\w.-]+))?(?:@(?P<revision>\w[\w./-]*))?",
    re.IGNORECASE | re.ASCII,
)
_QUANTIZATION: Final = re.compile(r"(?<![a-z0-9])(?:ud-)?([it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|mxfp4\w*)")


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


def parse(text: str) -> Reference | None:
    """Read `owner/repo:Q4_K_M@revision`, bare or as a URI."""
    if not (match := _REFERENCE.fullmatch(text.strip())):
        return None
    tag = (match["tag"] or "").lower()
    return Reference(
        match["repository"], tag * (tag != "latest"), match["revision"] or match["tree"] or "main"
    )


async def weights(reference: Reference, stem: str, settings: Settings) -> Weights:
    """A ready-made GGUF if the repository has the one asked for, or else a conversion."""
    fetcher = Fetcher(settings, _HUB_POLICY)
    listing = await _listing(reference, fetcher)
    has_safetensors = any(name.endswith(".safetensors") for name in support.wanted_files(listing))
    is_convertible = has_safetensors and "config.json" in listing
    choices = [name for name in listing if _is_model(name)]
    if choices:
        if chosen := choose(choices, reference.tag):
            return _ready_made(chosen, stem, listing)
        if not is_convertible:
            known = ", ".join(sorted({_quantization(name).upper() or name for name in choices}))
            cause = f"{reference.repository} has no GGUF file for {reference.tag.upper()}"
            raise YardError("model_not_found", cause, f"Choose one of {known}")
    if not is_convertible:
        cause = f"{reference.repository} holds neither a GGUF model nor config.json with model.safetensors"
        raise YardError("invalid_request", cause, "Name a repository that does, or one file by its URL")
    return await _converted(reference, stem, listing, fetcher)


def choose(names: list[str], tag: str) -> str | None:
    """The GGUF that `tag` means. `Q4_K` is not `Q4_K_M`, and `F16` is not `BF16`."""
    ranked = sorted(names, key=lambda name: (len(name), name))
    for wanted in [tag] if tag else PREFERRED:
        for name in ranked:
            path = PurePosixPath(name.lower())
            if wanted in (_quantization(name), path.name) or plain_stem(Path(path)).endswith(f"-{wanted}"):
                return name
    return None if tag else ranked[0]


def _quantization(name: str) -> str:
    found = _QUANTIZATION.findall(name.lower())
    return str(found[-1]).replace("fp16", "f16").replace("fp32", "f32") if found else ""


def _is_model(name: str) -> bool:
    is_first_part = split_parts(Path(name))[0] == Path(name)
    is_accessory = re.search(r"mmproj|imatrix[^-]*$", PurePosixPath(name.lower()).name)
    return name.lower().endswith(".gguf") and is_first_part and not is_accessory


def _ready_made(chosen: str, stem: str, listing: dict[str, File]) -> Weights:
    parts = [str(part) for part in split_parts(Path(chosen))]
    if missing := [part for part in parts if part not in listing]:
        cause = f"The repository lacks {missing[0]}, a part of the split file"
        raise YardError("download_failed", cause, "Choose another quantisation")
    # llama.cpp finds the other parts by their numbers.
    numbers = [f"-{number:05}-of-{len(parts):05}" for number in range(1, len(parts) + 1)]
    files = [
        _renamed(listing[part], f"{stem}{number if len(parts) > 1 else ''}.gguf")
        for part, number in zip(parts, numbers, strict=True)
    ]
    config: dict[str, Any] = {"parameters": {"model": files[0].filename}}
    if projectors := [name for name in listing if re.search(r"mmproj[^/]*\.gguf$", name.lower())]:
        best = choose(projectors, "f16") or choose(projectors, "bf16") or projectors[0]
        files.append(_renamed(listing[best], f"{stem}.mmproj.gguf"))
        config["mmproj"] = files[-1].filename
    return Weights(Artifacts(files), config)


def _renamed(file: File, filename: str) -> File:
    return File(filename, file.url, file.policy, file.sha256, file.size_bytes, is_name_generated=True)


async def _converted(reference: Reference, stem: str, listing: dict[str, File], fetcher: Fetcher) -> Weights:
    quantize = reference.tag or "f16"
    if quantize not in support.QUANTIZATIONS:
        cause = f"{reference.repository} must be converted, and {quantize!r} is not a quantisation for that"
        raise YardError("invalid_request", cause, f"Choose one of {', '.join(support.QUANTIZATIONS)}")
    described, _ = await _json(listing["config.json"].url, fetcher)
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


async def _listing(reference: Reference, fetcher: Fetcher) -> dict[str, File]:
    """Every file, by its path in the repository."""
    home, revision = f"{uris.hub_endpoint()}/{reference.repository}", quote(reference.revision, safe="")
    try:
        items = await _items(reference, fetcher)
        listing = {}
        for item in items:
            if item.get("type", "file") == "file":
                path, large = item.get("path") or item["rfilename"], item.get("lfs") or {}
                sha256 = str(large.get("oid") or large.get("sha256")).lower()
                # A gated repository masks its hashes with stars.
                sha256 = sha256 if re.fullmatch(r"[0-9a-f]{64}", sha256) else ""
                url = f"{home}/resolve/{revision}/{quote(path)}"
                listing[path] = File(path, url, _HUB_POLICY, sha256, int(item.get("size") or 0))
    except Refused as refusal:
        raise YardError(
            "model_not_found",
            f"Hugging Face does not show {reference.repository} at {reference.revision} "
            f"(HTTP {refusal.answer} from {uris.shown(uris.hub_endpoint())})",
            "Check the name; for a private or gated repository, accept its terms and set HF_TOKEN",
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _not_a_hub(home) from None
    return listing


async def _items(reference: Reference, fetcher: Fetcher) -> list[Any]:
    api = f"{uris.hub_endpoint()}/api/models/{reference.repository}"
    url, items = f"{api}/tree/{quote(reference.revision, safe='')}?recursive=true", []
    try:
        for _ in range(MAX_PAGES):
            page, url = await _json(url, fetcher)
            items += page
            if not url:
                break
    except Refused as refusal:
        if refusal.answer != 404 or reference.revision != "main":
            raise
        # Some mirrors offer only the older listing.
        items = (await _json(f"{api}?blobs=true", fetcher))[0]["siblings"]
    return items


async def _json(url: str, fetcher: Fetcher) -> tuple[Any, str]:
    document = await fetcher.read(url, MAX_JSON_BYTES)
    try:
        return json.loads(document.data), document.next_url
    except (ValueError, RecursionError):
        raise _not_a_hub(url) from None


def _not_a_hub(url: str) -> YardError:
    cause = f"{uris.shown(url)} did not answer with the JSON that Hugging Face sends"
    return YardError("download_failed", cause, "Check HF_ENDPOINT and any proxy")
