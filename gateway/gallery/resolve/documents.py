"""Fetches and parses indexes and definitions, and caches them for searches and for offline use."""

import asyncio
import hashlib
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from gateway.catalog.config.entries import load_document
from gateway.catalog.yaml import MAX_BYTES
from gateway.errors import YardError
from gateway.files import write_atomically
from gateway.net import uris
from gateway.net.fetch import Fetcher, Transient
from gateway.net.url_policy import UrlPolicy
from gateway.settings import Settings

VERSION: Final = 1
FRESH_S: Final = 600.0
# A host that is down must not slow each search by its timeout.
OUTAGE_FRESH_S: Final = 60.0


@dataclass(frozen=True)
class _Copy:
    fetched_at: float
    # The hash of the text, so that an unchanged index is not parsed again.
    sha256: str = ""
    document: Any = None
    # The code, cause and remedy of the last try, if it failed.
    failure: tuple[str, ...] = ()
    is_outage: bool = False

    def is_fresh(self) -> bool:
        return 0 <= time.time() - self.fetched_at < (OUTAGE_FRESH_S if self.is_outage else FRESH_S)


class Documents:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies: dict[str, _Copy] = {}
        self._refreshing: dict[str, asyncio.Task[_Copy]] = {}

    async def latest(self, url: str, policy: UrlPolicy) -> Any:
        """For an install: what the host has now, or the kept copy if the host cannot be reached."""
        if not policy.private_hosts:
            # A client must not read, through the copies, what it could not fetch.
            return (await self._fetch(url, policy, None, retry=True)).document
        known = await self._known(url)
        try:
            copy = await self._fetch(url, policy, known, retry=not (known and known.sha256))
        except Transient:
            if not (known and known.sha256):
                raise
            return known.document
        await self._keep(url, copy)
        return copy.document

    async def recent(self, url: str, policy: UrlPolicy, deadline: float | None = None) -> Any:
        """For a search of the operator's galleries: a copy that is some minutes old will do.

        Past `deadline`, on the loop's clock, the host counts as down, and the fetch goes on unawaited.
        """
        copy = await self._known(url)
        if uris.local_path(url):
            known, copy = copy, await self._fetch(url, policy, copy, retry=False)
            if known is None or copy.sha256 != known.sha256:
                await self._keep(url, copy)
        elif copy is None or not copy.is_fresh():
            if url not in self._refreshing:
                task = self._refreshing[url] = asyncio.create_task(self._refresh(url, policy, copy))
                task.add_done_callback(lambda _: self._refreshing.pop(url))
            refresh = self._refreshing[url]
            wait_s = deadline and max(deadline - asyncio.get_running_loop().time(), 0)
            await asyncio.wait([refresh], timeout=wait_s)
            if refresh.done():
                copy = refresh.result()
            else:
                # Record the outage: a command exits before the fetch ends, and the next would wait as long.
                await self._keep(url, copy := _failed(copy, Transient(f"{uris.shown(url)} is slow")))
        if not copy.sha256:
            raise YardError(*copy.failure)
        return copy.document

    async def _refresh(self, url: str, policy: UrlPolicy, known: _Copy | None) -> _Copy:
        try:
            copy = await self._fetch(url, policy, known, retry=False)
        except YardError as error:
            copy = _failed(known, error)
        await self._keep(url, copy)
        return copy

    async def _fetch(self, url: str, policy: UrlPolicy, known: _Copy | None, retry: bool) -> _Copy:
        data = (await Fetcher(self._settings, policy).read(url, MAX_BYTES, retry)).data
        sha256 = hashlib.sha256(data).hexdigest()
        if known and known.sha256 == sha256:
            return _Copy(time.time(), sha256, known.document)
        return _Copy(time.time(), sha256, await asyncio.to_thread(load_document, data, uris.shown(url)))

    async def _known(self, url: str) -> _Copy | None:
        if url not in self._copies and (copy := await asyncio.to_thread(_read, self._path(url))):
            self._copies.setdefault(url, copy)
        return self._copies.get(url)

    async def _keep(self, url: str, copy: _Copy) -> None:
        self._copies[url] = copy
        await asyncio.to_thread(_write, self._path(url), copy)

    def _path(self, url: str) -> Path:
        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
        return self._settings.state_path / "galleries" / f"{name}.json"


def _failed(known: _Copy | None, error: YardError) -> _Copy:
    known, failure = known or _Copy(0), (error.code, error.cause, error.remedy)
    return _Copy(time.time(), known.sha256, known.document, failure, isinstance(error, Transient))


def _read(path: Path) -> _Copy | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(path.read_bytes())
        if kept["version"] == VERSION and (kept["sha256"] or len(kept["failure"]) == 3):
            fetched_at, failure = float(kept["fetched_at"]), tuple(kept["failure"])
            return _Copy(fetched_at, kept["sha256"], kept["document"], failure, kept["is_outage"])
    return None


def _write(path: Path, copy: _Copy) -> None:
    """A copy that cannot be kept only costs another fetch."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"version": VERSION, **vars(copy)}).encode(), 0o600)
