"""`ollama://name:tag`: a model in Ollama's registry, or in another that serves its manifests."""

import hashlib
import re
from typing import Any, Final

from gateway.catalog.config.entries import Entry, ListedFile
from gateway.catalog.weights.gguf import part_names
from gateway.errors import YardError
from gateway.gallery.ollama import manifest, names
from gateway.gallery.ollama.manifest import Layer
from gateway.gallery.progress import Progress, Report
from gateway.net.fetch import Fetcher, Refused
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings

_SCHEME: Final = "ollama://"
_TYPES: Final = ("ollama.manifest.list", "docker.distribution.manifest")
_ACCEPT: Final = {"accept": ", ".join(f"application/vnd.{each}.v2+json" for each in _TYPES)}


def is_reference(text: str) -> bool:
    return text.strip().lower().startswith(_SCHEME)


def repository_url(name: names.Name) -> str:
    """As with Docker, a registry on this machine needs no TLS."""
    is_local = re.fullmatch(r"(localhost|127(\.\d+){3})(:\d+)?", name.host)
    return f"{'http' if is_local else 'https'}://{name.host}/v2/{name.namespace}/{name.model}"


async def entry(request: Entry, policy: UrlPolicy, settings: Settings, report: Report) -> Entry:
    """The model as a gallery entry. Only its manifest and its small layers are fetched."""
    uri = request.id or request.url
    if not (name := names.parse(uri.strip()[len(_SCHEME) :])):
        raise YardError("invalid_request", f"{uri[:200]!r} names no model", "Write it as ollama://name:tag")
    fetcher, home = Fetcher(settings, policy), repository_url(name)
    try:
        document = await fetcher.read(f"{home}/manifests/{name.tag}", manifest.MAX_BYTES, headers=_ACCEPT)
    except Refused as refusal:
        cause = f"{name.host} does not show {name} (HTTP {refusal.answer})"
        raise YardError("model_not_found", cause, "Check the name and the tag; it must be public") from None
    builds = manifest.gguf_builds(document.data)
    listed = manifest.read(await _text(home, builds[0], fetcher) if builds else document.data, str(name))
    custom = listed.customization({layer.kind: await _text(home, layer, fetcher) for layer in listed.texts})
    for warning in custom.warnings:
        report(Progress("warning", message=warning))

    def stem(layer: Layer) -> str:
        # Tags share layers, so a file is named after its content.
        return f"{name.model}-{layer.sha256[:12]}"

    parts, companions = listed.of_kind("model"), listed.of_kind("projector", "adapter")
    filenames = dict(zip(parts, part_names(stem(parts[0]), len(parts)), strict=True))
    filenames |= {layer: f"{stem(layer)}.gguf" for layer in companions}
    values: dict[str, Any] = {"parameters.model": filenames[parts[0]]}
    if projectors := listed.of_kind("projector"):
        values["mmproj"] = filenames[projectors[0]]
    if adapters := listed.of_kind("adapter"):
        values["lora_adapters"] = [filenames[layer] for layer in adapters]
    files = (
        ListedFile(as_, _url(home, each), each.sha256, each.size_bytes) for each, as_ in filenames.items()
    )
    custom.values = values | custom.values
    # As with an import, requests use Ollama's spelling, and the config's file a safe one.
    overrides = {} if request.name else {"name": str(name)}
    return Entry(
        name=names.file_safe(str(name)), config=custom.config, overrides=overrides, files=tuple(files)
    )


def _url(home: str, layer: Layer) -> str:
    return f"{home}/blobs/sha256:{layer.sha256}"


async def _text(home: str, layer: Layer, fetcher: Fetcher) -> bytes:
    data = (await fetcher.read(_url(home, layer), manifest.MAX_BYTES)).data
    if hashlib.sha256(data).hexdigest() != layer.sha256:
        cause = f"The {layer.kind} layer at {_url(home, layer)} does not have that SHA-256"
        raise YardError("download_failed", cause, "Check any proxy, then try again")
    return data
