"""Ollama's manifests, which list a model's layers in its store and in its registry alike."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from gateway.catalog.weights import formats
from gateway.errors import YardError
from gateway.files import decode_text
from gateway.gallery.ollama.parameters import NO_MESSAGES, Customization

# The limit for a manifest, and for each layer of text.
MAX_BYTES: Final = 1024**2
_MAX_LAYERS: Final = 128
_MEDIA_TYPE: Final = "application/vnd.ollama.image."
_MALFORMED: Final = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_TEXTS: Final = ("config", "template", "system", "params")
_WEIGHTS: Final = ("model", "projector", "adapter")


@dataclass(frozen=True)
class Layer:
    # The end of its media type, such as `model` or `template`.
    kind: str
    sha256: str
    size_bytes: int


@dataclass(frozen=True)
class Manifest:
    name: str
    layers: tuple[Layer, ...]

    def of_kind(self, *kinds: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind in kinds]

    @property
    def texts(self) -> list[Layer]:
        """The last of each kind."""
        return list({layer.kind: layer for layer in self.of_kind(*_TEXTS)}.values())

    def customization(self, texts: Mapping[str, bytes]) -> Customization:
        """`texts` has the content of each layer of text, by its kind. Raises YardError."""
        described, custom = self._object(texts, "config"), Customization()
        if fault := formats.ollama_only(str(described.get("model_family"))):
            raise YardError("unsupported_operation", f"{self.name} {fault}", formats.OLLAMA_ONLY_REMEDY)
        custom.set_system(decode_text(texts.get("system", b"")))
        try:
            custom.set_parameters(self._object(texts, "params"))
        except ValueError as error:
            raise _damaged(self.name, f"has a wrong parameter: {error}") from None
        try:
            # A renderer is code inside Ollama that replaces the template.
            if not described.get("renderer"):
                custom.set_template(decode_text(texts.get("template", b"")), "its template")
        except YardError as error:
            custom.warnings.append(f"The template in the weights is used, as Ollama's fails ({error.cause})")
        if self.of_kind("messages"):
            custom.warnings.append(NO_MESSAGES)
        # Layers of other media types only tie the manifest to its list.
        kinds = {layer.kind for layer in self.layers if "/" not in layer.kind}
        unknown = kinds - {*_TEXTS, *_WEIGHTS, "messages", "license"}
        custom.warnings += [f"Its layer of the type {kind[:80]!r} is ignored" for kind in sorted(unknown)]
        return custom

    def _object(self, texts: Mapping[str, bytes], kind: str) -> dict[str, Any]:
        try:
            return dict(json.loads(texts.get(kind, b"{}")) or {})
        except (ValueError, TypeError, RecursionError):
            raise _damaged(self.name, f"has a {kind} layer that is not a JSON object") from None


def gguf_builds(data: bytes) -> list[Layer]:
    """If `data` lists one manifest for each of Ollama's runners: those of GGUF files, llama.cpp's first."""
    with suppress(*_MALFORMED):
        builds = [item for item in json.loads(data)["manifests"] if item.get("format", "gguf") == "gguf"]
        return [
            _layer(item, "manifest") for item in sorted(builds, key=lambda i: i.get("runner") != "llamacpp")
        ]
    return []


def read(data: bytes, name: str) -> Manifest:
    """Raises YardError unless it is the manifest of a GGUF model."""
    try:
        document = json.loads(data)
        layers = [_layer(item, item["mediaType"]) for item in document.get("layers") or ()]
        if document.get("config", {}).get("digest"):
            layers.append(_layer(document["config"], "config"))
    except _MALFORMED:
        raise _damaged(name, "has a manifest that cannot be read") from None
    manifest = Manifest(name, tuple(layers))
    if not manifest.of_kind("model"):
        cause = f"{name} has no GGUF file, as it is a cloud model or is in a format for MLX"
        raise YardError("unsupported_operation", cause, formats.OLLAMA_ONLY_REMEDY)
    if len(layers) > _MAX_LAYERS:
        raise _damaged(name, f"has more than {_MAX_LAYERS} layers")
    return manifest


def _layer(item: Any, media_type: str) -> Layer:
    # The digest becomes part of a path or a URL.
    if not (digest := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", item["digest"])):
        raise ValueError("not a digest")
    kind = media_type.removeprefix(_MEDIA_TYPE)
    return Layer("template" if kind == "prompt" else kind, digest[1], max(int(item.get("size", 0)), 0))


def _damaged(name: str, fault: str) -> YardError:
    return YardError("invalid_request", f"Ollama's {name} {fault}", "Pull or create it again with Ollama")
