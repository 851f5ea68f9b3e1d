"""A server that has run out of file descriptors says so, and forgets it afterwards."""

import resource
import sys
import time

import pytest

from tests.support.dialects import refusal
from tests.support.tiny_models import write_tiny_model


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limit")
def test_it_is_named_and_passes(serve):
    server = serve()
    for name in ("loaded", "idle"):
        server.add_scripted(name)
    server.chat("loaded").raise_for_status()
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    # The catalog's scan is then due again.
    time.sleep(1.1)
    assert server.chat("loaded").status_code == 200
    assert refusal(server.chat("idle"), 503)["code"] == "too_many_open_files"
    server.add_model("new", write_tiny_model(server.models / "new.gguf"))
    for response in (server.chat("new"), server.http.get("/v1/models")):
        assert refusal(response, 503)["code"] == "too_many_open_files"
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    assert server.chat("idle").status_code == 200
    assert [(row["error"], row["warnings"]) for row in server.get("/admin/models")][-1] == (None, [])
    assert "Traceback" not in server.log
