import itertools

import pytest

from tests.support.dialects import DYING, SCRIPTS
from tests.support.server import Server

_numbers = itertools.count()


@pytest.fixture(scope="session")
def dialects(tmp_path_factory):
    """One server with a model for each script in `SCRIPTS`."""
    server = Server(tmp_path_factory.mktemp("dialects"))
    for name, script in SCRIPTS.items():
        server.add_scripted(name, script)
    yield server.start()
    server.stop()


@pytest.fixture
def dying(dialects):
    """A model whose worker exits after two tokens. Each test has its own, or the crashes would add up."""
    dialects.add_scripted(name := f"dying{next(_numbers)}", DYING)
    return name
