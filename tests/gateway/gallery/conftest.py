import asyncio
import dataclasses

import pytest
import yaml
from huggingface_hub import constants

from gateway.catalog.config.entries import read_entry
from gateway.errors import YardError
from gateway.gallery.install import removal
from gateway.gallery.install.installer import Installer
from gateway.gallery.resolve.recipe import request_for
from gateway.net import fetch
from gateway.net.url_policy import OPERATOR
from gateway.settings import Settings
from tests.support.file_host import FileHost
from tests.support.tiny_models import write_tiny_model


class Yard:
    """A models folder, and the installer run in this process."""

    def __init__(self, folder, host):
        self.models, self.host = folder / "models", host
        self.models.mkdir()
        self.settings = Settings(models_path=self.models, state_path=folder / "state", github_mirror=host.url)
        self.reports = []

    def set(self, **changes):
        self.settings = dataclasses.replace(self.settings, **changes)

    def stock(self, *entries):
        """Make these the entries of the gallery `shop`."""
        self.set(galleries=({"name": "shop", "url": self.host.put("/index.yaml", list(entries))},))

    def install(self, request, policy=OPERATOR, force=False, **options):
        self.reports = []
        entry = (
            request_for(request, **options) if isinstance(request, str) else read_entry(request, "Request")
        )
        return asyncio.run(Installer(self.settings).install(entry, policy, self.reports.append, force))

    def refusal(self, request, *arguments, **options):
        with pytest.raises(YardError) as caught:
            self.install(request, *arguments, **options)
        return caught.value

    def delete(self, name):
        return asyncio.run(removal.delete(name, self.settings))

    def said(self, phase):
        return "\n".join(report.message for report in self.reports if report.phase == phase)

    def config(self, name):
        return yaml.safe_load((self.models / f"{name}.yaml").read_text())

    def files(self):
        """Every file but the records, hidden ones too."""
        paths = (path.relative_to(self.models) for path in self.models.rglob("*") if path.is_file())
        return sorted(str(path) for path in paths if path.parts[:2] not in _RECORDS)


_RECORDS = ((".llamayard", "files"), (".llamayard", "models"))


@pytest.fixture
def host():
    yield (started := FileHost())
    started.close()


@pytest.fixture
def other_host():
    yield (started := FileHost())
    started.close()


@pytest.fixture
def yard(tmp_path, host, monkeypatch):
    monkeypatch.setattr(fetch, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setenv("HF_ENDPOINT", host.url)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    # huggingface_hub reads its variables once, when it is imported.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return Yard(tmp_path, host)


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf").read_bytes()


@pytest.fixture
def entry(host, gguf):
    """`entry(name, data)` serves the weights, and gives a gallery entry for them."""

    def make(name="tiny", data=gguf, **overrides):
        config = {"backend": "llama-cpp", "parameters": {"model": f"{name}.gguf"}, **overrides}
        return {"name": name, "overrides": config, "files": [host.listed(f"{name}.gguf", data)]}

    return make
