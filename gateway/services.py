"""The long-lived parts of a running gateway."""

import asyncio
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from gateway.catalog import Catalog, Model
from gateway.errors import YardError
from gateway.fleet import Fleet
from gateway.gallery import Gallery
from gateway.keys.keyring import Keyring
from gateway.keys.usage import UsageLog
from gateway.metrics import Metrics
from gateway.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    catalog: Catalog
    fleet: Fleet
    gallery: Gallery
    metrics: Metrics
    keys: Keyring
    usage: UsageLog
    _lookup_locks: WeakValueDictionary[str | None, asyncio.Lock] = field(
        default_factory=WeakValueDictionary, init=False
    )
    _listing: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def models(self) -> list[Model]:
        """Every valid model. Listing scans the folder and may read GGUF headers, so it runs in a thread."""
        # Scans in several threads would end no sooner, and would leave the event loop less of the GIL.
        async with self._listing:
            return await asyncio.to_thread(self.catalog.models)

    async def find(self, name: str | None, *, wildcards: bool = True) -> Model:
        """Look a model up without downloading anything. Handlers never call `Catalog.find`.

        Unless the cached entry is current, the lookup runs in a thread: it can scan the folder, read GGUF
        headers and compile templates.
        """
        # A burst of requests for one model then shares one lookup, and keeps its order of arrival.
        async with self._lookup_locks.setdefault(name, asyncio.Lock()):
            cached = self.catalog.find_cached(name) if name else None
            return cached or await asyncio.to_thread(self.catalog.find, name, wildcards=wildcards)

    async def model(self, name: str | None) -> Model:
        """Look a model up, and download any files that its config names by URI."""
        try:
            model = await self.find(name)
        except YardError as error:
            if not (error.code == "model_not_found" and name and await self.gallery.autoload(name)):
                raise
            model = await self.find(name)
        if model.downloads and await self.gallery.ensure(model):
            return await self.find(name)
        return model

    async def workers(self) -> list[dict[str, Any]]:
        """The workers as they are now, each compared with its config as that stands now."""
        configs: dict[str, Model | YardError] = {}
        for name in self.fleet.loaded_names():
            try:
                configs[name] = await self.find(name, wildcards=False)
            except YardError as error:
                configs[name] = error
        await self.fleet.refresh()
        return self.fleet.workers(configs)

    async def unload(self, name: str) -> bool:
        """Return whether it was loaded. The name is tried as given first: a worker can outlive its config."""
        return await self.fleet.unload(name) or await self.fleet.unload((await self.find(name)).name)
