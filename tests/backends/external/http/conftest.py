import shlex
import sys

import pytest

from tests.support import openai_server
from tests.support.openai_server import OpenAiServer
from tests.support.server import Server

KEY = "upstream-secret-0123456789"


@pytest.fixture(scope="session")
def mock_upstream():
    server = OpenAiServer(KEY).start()
    yield server
    server.stop()


@pytest.fixture
def upstream(mock_upstream):
    mock_upstream.play()
    return mock_upstream


@pytest.fixture(scope="session")
def front(tmp_path_factory, mock_upstream):
    """A gateway whose models `vllm` and `other` are the mock's, and whose `program` is a mock of its own."""
    url = mock_upstream.url
    targets = {
        "vllm": f"{url}/vllm/v1",
        "other": url,
        "wrongkey": url,
        "wrongpath": f"{url}/api",
        "program": shlex.join([sys.executable, "-I", "-S", openai_server.__file__, "--model={model}", "a b"]),
        "missing": "/no/such/program",
    }
    server = Server(
        tmp_path_factory.mktemp("front"),
        EXTERNAL_HTTP_BACKENDS=",".join(f"{name}:{target}" for name, target in targets.items()),
        EXTERNAL_HTTP_KEYS=f"vllm:{KEY},other:{KEY},wrongpath:{KEY},program:{KEY},wrongkey:{KEY}-old",
        API_KEY="first-caller,second-caller",
        STALL_TIMEOUT=3,
        QUEUE_TIMEOUT=60,
        DEBUG=True,
    )
    for name in targets:
        server.add_model(name, backend=name, parameters={"model": "m"})
    server.start().http.headers["authorization"] = "Bearer first-caller"
    yield server
    server.stop()
    assert KEY not in server.log
