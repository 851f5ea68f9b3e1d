"""The galleries' entries, each with whether it is installed and whether it runs here."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from gateway.catalog import safe_paths
from gateway.catalog.config.entries import fields_of
from gateway.catalog.weights.gguf import split_parts
from gateway.errors import YardError
from gateway.gallery.install.manifest import Records
from gateway.gallery.install.texts import config_name
from gateway.gallery.resolve import recipe, sources
from gateway.gallery.resolve.compatibility import Compatibility, CompatibilityChecker
from gateway.gallery.resolve.documents import Documents
from gateway.gallery.resolve.sources import Listed
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings

# Definitions that take longer are reported as not read, and go on loading for the next search.
DEFINITIONS_WAIT_S: Final = 8.0
NO_SIZE: Final = "The entry states no size"
_SHOWN: Final = ["url", "description", "license", "urls", "icon", "tags", "files", "size", "variants"]
_ENTRIES_BETWEEN_PAUSES: Final = 50


@dataclass(frozen=True)
class Found:
    entries: list[dict[str, Any]]
    # How many matched, before the limit.
    total: int
    # One for each gallery that could not be read.
    failures: list[YardError]


async def search(query: str, limit: int | None, documents: Documents, settings: Settings) -> Found:
    """Entries that hold every word, those that have them in their names first."""
    searched, text = sources.narrowed(query, settings)
    listed, failures = [], []
    reads = (sources.entries_of(source, documents.recent, settings) for source in searched)
    for result in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(result, YardError):
            failures.append(result)
        elif isinstance(result, BaseException):
            raise result
        else:
            listed += result
    matches = _ranked(listed, text.casefold().split())
    return Found(await _Describer(documents, settings).describe(matches[:limit]), len(matches), failures)


def _ranked(listed: list[Listed], words: list[str]) -> list[Listed]:
    def matches(each: Listed) -> bool:
        fields = each.item if "name" in each.item else fields_of(each.item)
        text = f"{each.name} {fields.get('tags') or ''} {fields.get('description') or ''}".casefold()
        return all(word in text for word in words)

    def rank(each: Listed) -> tuple[bool, int]:
        name = each.name.casefold()
        return [name] != words, sum(word not in name for word in words)

    return sorted(filter(matches, listed), key=rank) if words else listed


def _installed_without_config(records: Records) -> set[str]:
    """A record outlives files that are deleted by hand."""
    file_only = (record for record in records.models() if config_name(record.name) not in record.texts)
    return {record.name for record in file_only if records.is_complete(record)}


class _Describer:
    def __init__(self, documents: Documents, settings: Settings) -> None:
        self._documents, self._settings, self._checker = documents, settings, CompatibilityChecker(settings)
        self._definitions: dict[tuple[str, UrlPolicy], asyncio.Task[Any]] = {}
        self._deadline = asyncio.get_running_loop().time() + DEFINITIONS_WAIT_S

    async def describe(self, listed: list[Listed]) -> list[dict[str, Any]]:
        home = self._settings.models_path
        file_only = await asyncio.to_thread(_installed_without_config, Records(home))
        configs = {path.name for path in home.glob("*.yaml")}
        # Checking one entry for each definition first starts all the fetches at once.
        firsts = {str(each.item.get("url")): each for each in listed}
        await asyncio.gather(*map(self._checked, firsts.values()))
        described = []
        for number, each in enumerate(listed):
            if number % _ENTRIES_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
            compatibility, size_bytes = await self._checked(each)
            name, fields = each.name.replace("/", "__"), fields_of(each.item)
            shown = {key: fields[key] for key in _SHOWN if key in fields}
            described.append(
                {
                    "name": each.name,
                    **shown,
                    "id": each.id,
                    "gallery": each.source.describe(),
                    # LocalAI leaves it out when it is false.
                    **({"installed": True} if config_name(name) in configs or name in file_only else {}),
                    "runs_here": compatibility.runs_here,
                    "reason": compatibility.reason,
                    "size_bytes": size_bytes or None,
                }
            )
        return described

    async def _checked(self, listed: Listed) -> tuple[Compatibility, int]:
        unread = None
        try:
            safe_paths.model_name(listed.name)
            try:
                found = await recipe.of_listed(listed, self._read, self._settings)
            except YardError as error:
                unread, found = error, recipe.bare(listed)
        except YardError as error:
            return Compatibility(False, error.cause, error.remedy), 0
        config, size_bytes = found.config(listed.name), found.size_bytes()
        if unread and "backend" not in config:
            return Compatibility(
                None, f"Its definition was not read: {unread.cause}", unread.remedy
            ), size_bytes
        filenames = [file.filename for file, _ in found.files()]
        size_bytes = size_bytes or self._size_on_disk(config, filenames)
        compatibility = self._checker.check(config, filenames, size_bytes)
        if compatibility.runs_here and not size_bytes:
            return Compatibility(None, NO_SIZE, "`llamayard pull` checks it before it downloads"), 0
        return compatibility, size_bytes

    def _size_on_disk(self, config: dict[str, Any], filenames: list[str]) -> int:
        """Of the entry's files, or else of the weights that it names, if all are in the models folder."""
        parameters = fields_of(config).get("parameters")
        named = fields_of(parameters).get("model") if isinstance(parameters, dict) else None
        with suppress(OSError, ValueError):
            paths = [self._settings.models_path / name for name in filenames or [str(named)]]
            parts = {part for path in paths for part in split_parts(path)}
            size_bytes = sum(part.stat().st_size for part in parts)
            # Last, since it is the slow part, and most entries' files are absent.
            if all(safe_paths.is_inside(self._settings.models_path, str(part)) for part in parts):
                return size_bytes
        return 0

    async def _read(self, url: str, policy: UrlPolicy) -> Any:
        """Many entries share a definition, which is looked up once."""
        if (url, policy) not in self._definitions:
            self._definitions[url, policy] = asyncio.create_task(self._read_in_time(url, policy))
        if isinstance(result := await self._definitions[url, policy], YardError):
            raise YardError(result.code, result.cause, result.remedy)
        return result

    async def _read_in_time(self, url: str, policy: UrlPolicy) -> Any:
        try:
            return await self._documents.recent(url, policy, self._deadline)
        except YardError as error:
            return error
