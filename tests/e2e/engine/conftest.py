import pytest

from tests.support.server import Server

SMALL = {"context_size": 1024, "kv_pool": 2048}


@pytest.fixture(scope="package")
def server(tmp_path_factory, smollm2):
    """`chat` has every shortcut on, and `cold` has none."""
    server = Server(tmp_path_factory.mktemp("engine"))
    server.add_model("chat", smollm2, **SMALL)
    server.add_model("cold", smollm2, prompt_cache_all=False, speculation=False, jump_forward=False, **SMALL)
    server.add_model("single", smollm2, parallel=1, context_size=256, kv_pool=256)
    yield server.start()
    server.stop()
