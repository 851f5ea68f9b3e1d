"""The gallery as a running server uses it. What an idle server does not need is imported on first use."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Hashable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from gateway.catalog import Catalog, Model, safe_paths
from gateway.catalog.config.entries import Entry
from gateway.catalog.watch import stamp
from gateway.errors import YardError, as_yard_error
from gateway.gallery import preload
from gateway.gallery.jobs import Job, Jobs, logged
from gateway.gallery.progress import Progress
from gateway.net import uris
from gateway.net.url_policy import CLIENT, OPERATOR
from gateway.settings import Settings

if TYPE_CHECKING:
    from gateway.gallery.install.installer import Installer
    from gateway.gallery.ollama.parameters import Customization
    from gateway.gallery.search import Found

log = logging.getLogger(__name__)


class Gallery:
    """Every method but `preload` and `ensure` acts for an API client, under the CLIENT URL policy."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._settings, self._catalog = settings, catalog
        self.jobs = Jobs()
        self.ready = not preload.has_work(settings)
        # What the preload could not install, each as {entry, code, error}.
        self.failures: list[dict[str, str]] = []
        self._shared: dict[Hashable, asyncio.Task[None]] = {}
        # For each model, its downloads and the stamps of their files when they were last verified.
        self._fetched: dict[str, object] = {}

    async def preload(self) -> None:
        """Install what the settings name, then fetch what the configs name. It raises nothing."""
        if self.ready:
            return
        try:
            for label, read in preload.requests(self._settings):
                await self._noting_failure(label, partial(self._preload_one, label, read))
            for model in await asyncio.to_thread(self._catalog.models):
                if model.downloads and not model.alias_of:
                    await self._noting_failure(model.name, partial(self.ensure, model))
        finally:
            self.ready = True

    async def ensure(self, model: Model) -> bool:
        """Fetch what the model's config names by URI. True if the model should be looked up again."""
        if self._fetched.get(model.name) == self._state_of(model):
            return False

        async def fetch() -> None:
            await self._installer.fetch_for(model, logged(model.name))
            self._fetched[model.name] = self._state_of(model)

        await self._once(("ensure", model.name, model.downloads), fetch)
        return True

    async def autoload(self, name: str) -> bool:
        """With AUTOLOAD_GALLERIES, install the gallery entry that a request names as its model.

        Otherwise it raises YardError if the preload is why the model is absent.
        """
        if not self._settings.autoload_galleries:
            self._raise_if_preload_is_cause(name)
            return False
        from gateway.gallery.resolve import sources

        try:
            listed = await sources.find(name, self._installer.documents.recent, self._settings, logged(name))
            request = Entry(id=listed.id, name=safe_paths.model_name(name))
        except YardError:
            return False
        # A model that is installed and still not found was disabled on purpose.
        if (self._settings.models_path / f"{request.name}.yaml").exists():
            return False

        async def install() -> None:
            await self._installer.install(request, CLIENT, logged(name))

        await self._once(("autoload", name), install)
        return True

    async def search(self, query: str, limit: int | None) -> "Found":
        from gateway.gallery.search import search

        found = await search(query, limit, self._installer.documents, self._settings)
        for failure in found.failures:
            log.warning("%s", failure)
        return found

    def apply(self, request: Entry) -> Job:
        self._check_allowed()
        if request.name:
            safe_paths.model_name(request.name)
        subject = request.name or uris.shown(request.id or request.url)
        work = partial(self._installer.install, request, CLIENT)
        return self.jobs.start(subject, work, source=uris.shown(request.id))

    async def pull(self, reference: str, name: str | None = None) -> AsyncGenerator[Progress, None]:
        """Install a model, and yield the progress. Closing the generator cancels the install."""
        from gateway.gallery.resolve.recipe import request_for

        self._check_allowed()
        steps: asyncio.Queue[Progress | None] = asyncio.Queue()
        report = logged(uris.shown(reference), steps.put_nowait)
        task = asyncio.create_task(self._installer.install(request_for(reference, name), CLIENT, report))
        task.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while step := await steps.get():
                yield step
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def importable(self) -> dict[str, Any]:
        """The models in this machine's other stores."""

        def look() -> dict[str, Any]:
            from gateway.gallery.imports import listing, stores

            found = stores.find()
            folders, models = list(map(str, found.folders)), listing.describe(found, self._settings)
            return {"models": models, "folders": folders, "warnings": found.warnings}

        return await asyncio.to_thread(look)

    async def start_importing(self, found_name: str, name: str) -> Job:
        """A client may name only a model that was found, and never a path."""
        from gateway.gallery.imports import importer, stores

        self._check_allowed()
        if name:
            safe_paths.model_name(name)
        source = await asyncio.to_thread(lambda: stores.find().named(found_name))
        work = partial(importer.install, source, self._settings, name=name)
        return self.jobs.start(name or source.model_name, work, source=source.id)

    async def derive(self, name: str, base: str, custom: "Customization") -> list[str]:
        """Write a model that is made from the installed model `base`, and return the warnings."""
        from gateway.gallery.imports import importer
        from gateway.gallery.imports.source import Importable

        self._check_allowed()
        steps: list[Progress] = []
        source = Importable(
            "api", "The request", name, base=base, config=custom.config, warnings=custom.warnings
        )
        await importer.install(source, self._settings, logged(name, steps.append))
        return [step.message for step in steps if step.phase == "warning"]

    async def delete(self, name: str) -> list[str]:
        from gateway.gallery.install import removal

        self._check_allowed()
        removed = await removal.delete(name, self._settings)
        log.info("deleted %s", ", ".join(removed) or name)
        return removed

    def start_deleting(self, name: str, unload: Callable[[str], Awaitable[object]]) -> Job:
        async def work(_: object) -> None:
            await self.delete(name)
            await unload(name)

        self._check_allowed()
        return self.jobs.start(name, work, is_deletion=True)

    async def aclose(self) -> None:
        tasks = list(self._shared.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(self.jobs.aclose(), *tasks, return_exceptions=True)

    @cached_property
    def _installer(self) -> "Installer":
        from gateway.gallery.install.installer import Installer

        return Installer(self._settings)

    def _check_allowed(self) -> None:
        if self._settings.disable_gallery_endpoint:
            cause = "DISABLE_GALLERY_ENDPOINT forbids changing models over the API"
            raise YardError("forbidden", cause, "Use the llamayard command on the server, with --models-path")

    def _raise_if_preload_is_cause(self, name: str) -> None:
        absent = f"There is no model named {name[:200]!r}"
        for failure in self.failures:
            if name in (failure["entry"], failure["entry"].partition("@")[2]):
                cause = f"{absent}, as its preload failed: {failure['error']}"
                raise YardError("model_not_found", cause, "", param="model")
        if not self.ready:
            remedy = "The preload is still installing models; wait until /readyz answers 200"
            raise YardError("model_not_found", f"{absent} yet", remedy, param="model")

    def _state_of(self, model: Model) -> object:
        return [(each, stamp(self._settings.models_path / each.filename)) for each in model.downloads]

    async def _preload_one(self, label: str, read: Callable[[], Entry]) -> None:
        request = read()
        if not await asyncio.to_thread(self._installer.installed_by, request):
            await self._installer.install(request, OPERATOR, logged(label), is_preload=True)

    async def _noting_failure(self, label: str, work: Callable[[], Awaitable[object]]) -> None:
        try:
            await work()
        except Exception as failure:
            error = as_yard_error(failure)
            log.error("the preload of %s failed: %s", label, error)
            self.failures.append({"entry": label, "code": error.code, "error": str(error)})

    async def _once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Requests that need the same work share one task, which goes on even if they are cancelled."""
        if key not in self._shared:
            task = self._shared[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._shared.pop(key))
        await asyncio.shield(self._shared[key])
