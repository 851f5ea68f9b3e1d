import shutil
import textwrap

import pytest

from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.settings import Settings
from tests.support.tiny_models import write_tiny_model


class Folder:
    """A models folder that starts with the tiny model `w.gguf`, and a catalog of it."""

    def __init__(self, path):
        self.path = path
        self.configure()

    def configure(self, **settings):
        self.settings = Settings(**{"models_path": self.path, "threads": 1} | settings)
        self.catalog = Catalog(self.settings)

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def model(self, keys="", weights="w.gguf"):
        """The model `m`, whose config is `keys` and then its weights."""
        self.write("m.yaml", f"{textwrap.dedent(keys)}\nparameters.model: {weights}\n")
        return self.catalog.find("m")

    def refusal(self, keys="", weights="w.gguf"):
        with pytest.raises(YardError) as failure:
            self.model(keys, weights)
        assert failure.value.code == "model_config_invalid"
        return str(failure.value)

    def names(self):
        return [model.name for model in self.catalog.models()]


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "w.gguf")


@pytest.fixture
def folder(tmp_path, tiny_weights):
    (path := tmp_path / "models").mkdir()
    shutil.copy(tiny_weights, path)
    return Folder(path)
