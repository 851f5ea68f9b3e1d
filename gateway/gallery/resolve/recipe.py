"""From a request to the entries and definitions behind it, and the config that they make together."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final
from urllib.parse import urljoin

from gateway.catalog.config.entries import (
    MAX_DEFINITIONS,
    Entry,
    ListedFile,
    merged_config,
    merged_files,
    merged_templates,
    read_definition,
    read_entry,
    without_own_config,
)
from gateway.catalog.config.locations import CONFIG_SUFFIXES
from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import plain_stem
from gateway.errors import YardError
from gateway.gallery.progress import Report
from gateway.gallery.resolve import hub, ollama_registry, sources
from gateway.gallery.resolve.compatibility import CompatibilityChecker
from gateway.gallery.resolve.sources import Listed, Read
from gateway.net import uris
from gateway.net.url_policy import OPERATOR, UrlPolicy
from gateway.settings import Settings

_FILE_SUFFIXES: Final = (*CONFIG_SUFFIXES, *formats.SUFFIXES)


@dataclass(frozen=True)
class Layer:
    entry: Entry
    # Which hosts and files the URIs in the entry may name.
    policy: UrlPolicy


@dataclass(frozen=True)
class Recipe:
    """Definition, entry and request, in that order: a later layer wins."""

    layers: tuple[Layer, ...]

    @property
    def entries(self) -> list[Entry]:
        return [layer.entry for layer in self.layers]

    def last(self, key: str) -> Any:
        return next(filter(None, (getattr(layer.entry, key) for layer in reversed(self.layers))), None)

    def config(self, name: str, base: dict[str, Any] | None = None) -> dict[str, Any]:
        """Empty if no layer configures anything."""
        return merged_config(self.entries, name, base)

    def files(self) -> list[tuple[ListedFile, UrlPolicy]]:
        return [(file, self.layers[index].policy) for file, index in merged_files(self.entries)]

    def without_files(self) -> "Recipe":
        layers = (Layer(replace(each.entry, files=(), size_bytes=0), each.policy) for each in self.layers)
        return Recipe(tuple(layers))

    def templates(self) -> dict[str, str]:
        return merged_templates(self.entries)

    def size_bytes(self) -> int:
        sizes = [file.size_bytes for file, _ in self.files()]
        return sum(sizes) if sizes and all(sizes) else self.last("size_bytes") or 0


def request_for(reference: str, name: str | None = None, quantize: str | None = None) -> Entry:
    """The request that `llamayard pull` and MODELS mean by a gallery id, a repository or a URI."""
    key = "url" if uris.is_uri(reference.strip()) else "id"
    return read_entry({key: reference, "name": name, "convert": {"quantize": quantize}}, "The request")


async def of_request(
    request: Entry, policy: UrlPolicy, read: Read, settings: Settings, report: Report
) -> Recipe:
    reference = request.id or request.url
    if not (reference or request.config or request.overrides or request.files):
        raise YardError("invalid_request", "The request names no model", "Give an id or a url", param="id")
    layers: tuple[Layer, ...] = ()
    if ollama_registry.is_reference(reference):
        entry = await ollama_registry.entry(request, policy, settings, report)
        layers = (Layer(entry, policy.within(reference)),)
    elif request.id and not uris.is_uri(request.id):
        layers = await _of_id(request, policy, read, settings, report)
    elif reference:
        layers = await _of_uri(reference, policy, read, settings)
    return Recipe((*layers, Layer(request, policy)))


async def of_listed(listed: Listed, read: Read, settings: Settings) -> Recipe:
    return Recipe(await _with_definitions(bare(listed).layers[0], listed.index_url, read, settings))


def bare(listed: Listed) -> Recipe:
    """The entry without its definition."""
    entry = read_entry(listed.item, f"The entry {listed.id}")
    return Recipe((Layer(entry, OPERATOR.within(listed.index_url)),))


async def _of_id(
    request: Entry, policy: UrlPolicy, read: Read, settings: Settings, report: Report
) -> tuple[Layer, ...]:
    text = request.id
    try:
        listed = await sources.find(text, read, settings, report)
    except YardError:
        if policy.local_files and text.lower().endswith(_FILE_SUFFIXES) and os.path.isfile(text):
            return await _of_uri(f"file://{os.path.abspath(text)}", policy, read, settings)
        if hub.parse(text) or (text.count("/") > 1 and text.lower().endswith(formats.SUFFIXES)):
            return await _of_uri(f"huggingface://{text}", policy, read, settings)
        raise
    try:
        layers = (await of_listed(listed, read, settings)).layers
    except YardError:
        # If the entry's own backend rules it out, that is the fault worth reporting.
        alone = bare(listed)
        if (
            request.overrides
            or not CompatibilityChecker(settings).check(alone.config(listed.name), [], 0).is_unfixable
        ):
            raise
        layers = alone.layers
    if request.variant in ("", listed.name):
        return layers
    if request.variant not in (known := layers[-1].entry.variants):
        cause = f"{listed.id} has no variant {request.variant!r}"
        remedy = f"Choose one of {', '.join(known)}" if known else "Leave it out"
        raise YardError("invalid_request", cause, remedy, param="variant")
    variant = await sources.find(f"{listed.source.name}@{request.variant}", read, settings, report)
    return *(await of_listed(variant, read, settings)).layers, Layer(Entry(name=listed.name), policy)


async def _of_uri(uri: str, policy: UrlPolicy, read: Read, settings: Settings) -> tuple[Layer, ...]:
    if repository := hub.parse(uri):
        return (Layer(Entry(name=repository.default_name, repository=uri), policy),)
    file = Path(uris.file_name(uri))
    if file.suffix.lower() not in formats.SUFFIXES:
        return await _with_definitions(Layer(Entry(url=uri), policy), "", read, settings)
    uris.resolve(uri, settings)
    # The catalog takes a file:// model for a path, and would not copy it into the folder.
    files = (ListedFile(file.name, uri),) if uris.local_path(uri) else ()
    config = {"parameters": {"model": file.name if files else uri}}
    return (Layer(Entry(name=plain_stem(file).lower(), config=config, files=files), policy),)


async def _with_definitions(top: Layer, top_url: str, read: Read, settings: Settings) -> tuple[Layer, ...]:
    layers, url = [top], top_url
    while uri := layers[0].entry.url:
        if len(layers) > MAX_DEFINITIONS:
            cause = f"{uris.shown(top.entry.url)} leads from one definition to another without end"
            raise YardError("invalid_request", cause, "Correct the url keys")
        url = uris.resolve(uri if uris.is_uri(uri) else urljoin(url, uri), settings)
        policy = layers[0].policy
        definition = read_definition(await read(url, policy), uris.shown(url))
        # A definition that gives no name goes by its file's.
        definition = replace(definition, name=definition.name or Path(uris.file_name(url)).stem)
        layers[0:1] = [
            Layer(definition, policy.within(url)),
            Layer(without_own_config(layers[0].entry), policy),
        ]
    return tuple(layers)
