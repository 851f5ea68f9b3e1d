"""The galleries that this server knows, and the entries that each lists."""

import difflib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Final

from gateway.catalog.config import values
from gateway.catalog.config.entries import fields_of
from gateway.errors import YardError
from gateway.gallery.ollama import names as ollama_names
from gateway.gallery.progress import Progress, Report
from gateway.net import uris
from gateway.net.url_policy import OPERATOR, UrlPolicy
from gateway.settings import Settings

# Either method of Documents.
Read = Callable[[str, UrlPolicy], Awaitable[Any]]


@dataclass(frozen=True)
class GallerySource:
    name: str
    url: str
    mirrors: tuple[str, ...] = ()

    def describe(self) -> dict[str, str]:
        return {"name": self.name, "url": uris.shown(self.url)}


@dataclass(frozen=True)
class Listed:
    """An index's entry as it was written. It is checked only when it is used."""

    name: str
    item: dict[str, Any]
    source: GallerySource
    index_url: str

    @property
    def id(self) -> str:
        return f"{self.source.name}@{self.name}"


BUILT_IN: Final = GallerySource("llamayard", f"file://{resources.files('gateway.gallery') / 'index.yaml'}")
# Used only for an id that starts with `localai@`, so that no host is contacted unless someone names it.
LOCALAI: Final = GallerySource(
    "localai", "https://index.localai.io/models", ("github:mudler/LocalAI/gallery/index.yaml@master",)
)


def configured(settings: Settings) -> list[GallerySource]:
    """The operator's galleries come first, so that they may redefine a built-in name."""
    return [*(_source(item, number) for number, item in enumerate(settings.galleries, 1)), BUILT_IN]


def narrowed(text: str, settings: Settings) -> tuple[list[GallerySource], str]:
    """The galleries that `gallery@name` or `name` is looked for in, and the name."""
    prefix, at, rest = text.partition("@")
    known = configured(settings)
    named = [source for source in (*known, LOCALAI) if at and source.name.lower() == prefix.strip().lower()]
    return (named[:1], rest) if named else (known, text)


async def entries_of(source: GallerySource, read: Read, settings: Settings) -> list[Listed]:
    """From the first of the gallery's hosts that answers."""
    failures = []
    for uri in (source.url, *source.mirrors):
        try:
            url = uris.resolve(uri, settings)
            if not isinstance(document := await read(url, OPERATOR) or [], list):
                raise YardError("invalid_request", f"{uris.shown(uri)} is not a list", "Check GALLERIES")
        except YardError as error:
            failures.append(error)
        else:
            named = ((_name_in(item), item) for item in document)
            return [Listed(name, item, source, url) for name, item in named if name]
    cause = f"The gallery {source.name!r} cannot be read: {failures[0].cause}"
    raise YardError(failures[0].code, cause, failures[0].remedy)


async def find(text: str, read: Read, settings: Settings, report: Report) -> Listed:
    """The first entry of that name, in any letter case. Raises `model_not_found` if all galleries lack it."""
    searched, name = narrowed(text, settings)
    failures: list[YardError] = []
    names: list[str] = []
    for source in searched:
        try:
            entries = await entries_of(source, read, settings)
        except YardError as error:
            failures.append(error)
            continue
        if found := next((each for each in entries if _folded(each.name) == _folded(name)), None):
            for failure in failures:
                report(Progress("warning", message=str(failure)))
            return found
        names += [each.name for each in entries]
    if failures:
        raise failures[0]
    remedy = "Look with `llamayard search`, or name a Hugging Face repository as owner/repo"
    if near := difflib.get_close_matches(name[:200].lower(), names, 1, 0.75):
        remedy = f"Did you mean {near[0]!r}? {remedy}"
    if ":" in text and ollama_names.parse(text):
        remedy += f". For Ollama's registry, write ollama://{text.strip()}"
    elif not near and "@" not in text and not settings.galleries:
        remedy += f". For LocalAI's own gallery, write localai@{name[:200]}"
    raise YardError("model_not_found", f"No gallery lists {text[:200]!r}", remedy, param="id")


def _source(item: dict[str, Any], number: int) -> GallerySource:
    fields = fields_of(item)
    mirrors = fields.get("mirrors")
    return GallerySource(
        str(fields.get("name") or f"gallery{number}"),
        str(fields.get("url", "")),
        tuple(map(str, mirrors)) if isinstance(mirrors, list) else (),
    )


def _name_in(item: Any) -> str:
    name = item.get("name") or fields_of(item).get("name") if isinstance(item, dict) else None
    return "" if isinstance(name, dict | list) else values.text(name).strip()


def _folded(name: str) -> str:
    return name.strip().replace("/", "__").casefold()
