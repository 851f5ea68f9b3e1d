"""The long-lived parts of a running gateway."""

import asyncio
from dataclasses import dataclass

from gateway.catalog import Catalog, Model
from gateway.errors import YardError
from gateway.fleet import Fleet
from gateway.gallery import Gallery
from gateway.metrics import Metrics
from gateway.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    catalog: Catalog
    fleet: Fleet
    gallery: Gallery
    metrics: Metrics

    async def models(self) -> list[Model]:
        # The first sight of a weights file reads its header.
        return await asyncio.to_thread(self.catalog.models)

    async def model(self, name: str | None) -> Model:
        """Find a model, and fetch its files if its config says where from."""
        try:
            model = self.catalog.find(name)
        except YardError as error:
            if not (error.code == "model_not_found" and name and await self.gallery.autoload(name)):
                raise
            model = self.catalog.find(name)
        if model.downloads and await self.gallery.ensure(model):
            return self.catalog.find(model.name)
        return model

    async def unload(self, name: str) -> bool:
        """Whether the model was loaded. A worker can outlive its config, and a name can be an alias."""
        return await self.fleet.unload(name) or await self.fleet.unload(self.catalog.find(name).name)
