"""Model lookups must not block the event loop. The app runs in this process, so that threads can be seen."""

import asyncio
import contextlib
import re
import threading

import httpx
import pytest

from gateway.app import MODULES, create_app
from gateway.catalog import Catalog, folder
from gateway.catalog.config import files
from gateway.errors import YardError
from gateway.fleet import Fleet
from gateway.gallery import Gallery
from gateway.keys.keyring import Keyring
from gateway.keys.usage import UsageLog
from gateway.metrics import Metrics
from gateway.services import Services
from gateway.settings import Settings
from tests.support.server import HI

# The weights are missing, so that no worker starts.
CONFIG = "name: m\nparameters: {model: absent.gguf}\n"
# These look a name up in the galleries, not in the models folder.
GALLERY_ROUTES = {"/api/pull", "/models/apply", "/models/available"}
# Enough for the body of any route.
FIELDS = {"messages": HI, "max_tokens": 1, "tokens": [1], "documents": ["a"]} | dict.fromkeys(
    ("prompt", "input", "content", "query", "instruction", "input_prefix", "input_suffix", "from"), "a"
)


@pytest.fixture
def settings(tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "m.yaml").write_text(CONFIG)
    (models / "alias.yaml").write_text("name: alias\nalias: m\n")
    return Settings(models_path=models, state_path=tmp_path / "state", threads=1)


@pytest.fixture
def slow_calls(monkeypatch):
    """The thread of each folder scan and of each config build, which is what reads headers and templates."""
    threads = []

    def record(module, name):
        real = getattr(module, name)

        def recorded(*arguments):
            threads.append(threading.current_thread())
            return real(*arguments)

        monkeypatch.setattr(module, name, recorded)

    record(files, "list_folder")
    record(folder, "build")
    return threads


@pytest.fixture
def no_periodic_rescan(monkeypatch):
    monkeypatch.setattr(folder, "_RESCAN_S", 3600)


@contextlib.asynccontextmanager
async def running(settings):
    catalog, metrics = Catalog(settings), Metrics()
    fleet, gallery = Fleet(settings, metrics), Gallery(settings, catalog)
    services = Services(settings, catalog, fleet, gallery, metrics, Keyring(settings), UsageLog(None))
    await services.fleet.start()
    async with contextlib.aclosing(services.fleet), contextlib.aclosing(services.gallery):
        yield services


async def call(client, endpoint, name):
    path = re.sub(r"\{.*?\}", name, endpoint.paths[0])
    if re.search("transcriptions|translations", path):
        return await client.post(path, data={"model": name}, files={"file": b"audio"})
    return await client.request(endpoint.method, path, json=FIELDS | {"model": name})


@pytest.mark.parametrize("name", ["m", "alias", "M:latest", "unknown"])
def test_no_handler_scans_the_folder_on_the_event_loop(settings, slow_calls, monkeypatch, name):
    # Every lookup then misses the cache.
    monkeypatch.setattr(folder, "_RESCAN_S", 0)
    endpoints = [each for module in MODULES for each in module.router.endpoints]
    # Deletions go last, so that the other routes find the model.
    endpoints.sort(key=lambda endpoint: "delete" in endpoint.paths[0])
    scanning, blocking = set(), set()

    async def call_every_route():
        async with running(settings) as services:
            transport = httpx.ASGITransport(create_app(services))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
                for endpoint in endpoints:
                    if (path := endpoint.paths[0]) in GALLERY_ROUTES:
                        continue
                    slow_calls.clear()
                    assert (await call(client, endpoint, name)).status_code != 500, path
                    if slow_calls:
                        scanning.add(path)
                    if threading.current_thread() in slow_calls:
                        blocking.add(path)

    asyncio.run(call_every_route())
    assert blocking == set()
    # A route that refused the request before its lookup would pass without being tested.
    takes_a_model = {
        each.paths[0] for each in endpoints if each.body and "model" in each.body.model_fields
    } - GALLERY_ROUTES
    others = {
        "/v1/audio/transcriptions",
        "/v1/models/{name:path}",
        "/admin/models/{name:path}",
        "/backend/monitor",
    }
    assert scanning >= takes_a_model | others


@pytest.mark.parametrize("name", ["m", "alias"])
def test_a_burst_shares_one_lookup_and_keeps_its_order(settings, no_periodic_rescan, monkeypatch, name):
    lookups, finished = [], []
    find = Catalog.find
    monkeypatch.setattr(
        Catalog, "find", lambda self, name, **how: lookups.append(name) or find(self, name, **how)
    )

    async def burst():
        async with running(settings) as services:

            async def look_up(number):
                finished.append((number, (await services.find(name)).name))

            await asyncio.gather(*map(look_up, range(20)))

    asyncio.run(burst())
    assert lookups == [name]
    assert finished == [(number, "m") for number in range(20)]


@pytest.mark.parametrize("name", ["m", "alias"])
def test_a_cached_lookup_sees_each_edit_at_once(settings, no_periodic_rescan, name):
    config = settings.models_path / "m.yaml"

    async def edit_and_look_up():
        async with running(settings) as services:
            for size in (512, 1024):
                config.write_text(f"{CONFIG}context_size: {size}\n")
                assert (await services.find(name)).spec.llama.context_size == size
            for fault in ("disabled: true", "threads: many", "["):
                config.write_text(CONFIG + fault)
                # The second lookup finds the failure in the cache.
                for _ in range(2):
                    with pytest.raises(YardError):
                        await services.find(name)

    asyncio.run(edit_and_look_up())
