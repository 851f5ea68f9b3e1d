import asyncio

import pytest
from huggingface_hub import constants

from gateway.catalog import Catalog
from gateway.gallery.imports import importer, listing, paths, stores
from tests.support.ollama_store import OllamaStore


class Machine:
    """A home folder with the three stores in their usual places, and a models folder to import into."""

    def __init__(self, home, yard):
        self.home, self.yard = home, yard
        self.ollama = OllamaStore(home / ".ollama/models")

    def write(self, place, content):
        (path := self.home / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def listed(self):
        return {each["id"]: each for each in listing.describe(stores.find(), self.yard.settings)}

    def take(self, given, **options):
        """Import a found name or a path, and return the model."""
        settings, self.yard.reports = self.yard.settings, []
        source = stores.find().named(given) if isinstance(given, str) else paths.at_path(given, settings)
        name = asyncio.run(importer.install(source, settings, self.yard.reports.append, **options))
        return Catalog(settings, quiet=True).find(name)


@pytest.fixture
def machine(tmp_path, yard, monkeypatch):
    for name in ("OLLAMA_MODELS", "LMSTUDIO_MODELS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/.cache/huggingface/hub"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(stores, "_OLLAMA_SERVICES", ())
    return Machine(tmp_path / "home", yard)


@pytest.fixture
def unprobed(monkeypatch):
    """Leaves out the child process that asks llama.cpp, which test_probe.py covers."""

    async def refusal(weights, timeout_s):
        return None

    monkeypatch.setattr(importer, "llama_refusal", refusal)
