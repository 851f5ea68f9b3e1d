import functools

import pytest

from tests.support.direct import Direct
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, seed)` is the path of a tiny model."""
    folder = tmp_path_factory.mktemp("tiny")

    @functools.cache
    def path(architecture="llama", seed=0):
        return write_tiny_model(folder / f"{architecture}-{seed}.gguf", architecture, seed=seed)

    return path


@pytest.fixture
def load(tiny):
    """`load(weights, **settings)` gives a backend that ends with the test."""
    loaded = []

    def create(weights=None, **settings):
        loaded.append(Direct(weights or tiny(), **settings))
        return loaded[-1]

    yield create
    for direct in loaded:
        direct.close()
