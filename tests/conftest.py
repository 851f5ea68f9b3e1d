import itertools
import os

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from tests.support import weights
from tests.support.gpus import Cards
from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_user_settings(tmp_path_factory):
    """Keep the developer's ~/.config/llamayard/.env from this process and from all that it starts."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session", autouse=True)
def no_user_models(tmp_path_factory):
    """Keep `import` and an empty `ls` away from the developer's own stores."""
    for name in ("OLLAMA_MODELS", "LMSTUDIO_MODELS", "HF_HUB_CACHE"):
        os.environ[name] = str(tmp_path_factory.mktemp("store"))
    # huggingface_hub has read its variables already.
    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"]


@pytest.fixture
def serve(tmp_path):
    """`serve(*flags, **settings)` gives a server that ends with the test, started unless `start=False`."""
    servers, numbers = [], itertools.count()

    def create(*flags, start=True, **env):
        servers.append(server := Server(tmp_path / f"server{next(numbers)}", *flags, **env))
        return server.start() if start else server

    yield create
    for server in servers:
        server.stop()
        if server.process:
            # pytest shows this only for a test that failed.
            print(server.log[-20_000:])


@pytest.fixture
def cards(tmp_path):
    """Simulated GPUs: `cards.add(bytes)` for each, and then `serve(**cards.env)`."""
    machine = Cards(tmp_path)
    yield machine
    machine.close()


@pytest.fixture(scope="session")
def smollm2():
    return weights.pulled("smollm2") / "smollm2.gguf"


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory, smollm2):
    """One server for the whole run, with the model `smollm2`. Add models under names of your own."""
    server = Server(tmp_path_factory.mktemp("chat_server"))
    weights.install(server, "smollm2")
    yield server.start()
    server.stop()
