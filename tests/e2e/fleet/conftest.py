from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.supervision import BACKENDS, troubled_server


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """One server for the module, with its `SETTINGS`. Each test adds models under names of its own."""
    started = troubled_server(tmp_path_factory.mktemp("fleet"), **getattr(request.module, "SETTINGS", {}))
    yield started.start()
    started.stop()
    assert "Traceback" not in started.log


@pytest.fixture
def serve(serve):
    return lambda **env: serve(PYTHON_BACKENDS=BACKENDS, **env)


@pytest.fixture
def background():
    """`background(function, *arguments)` gives a future."""
    threads = ThreadPoolExecutor(32)
    yield threads.submit
    threads.shutdown(wait=False)
