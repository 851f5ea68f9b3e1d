"""A worker with two threads finds itself on one core."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from backends.threads.meter import allowed_cpus
from tests.support import weights
from tests.support.server import wait_for

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(allowed_cpus()) < 2, reason="It needs Linux and two cores"
)
TEXT = " apple" * 100
REQUESTS = {
    "smollm2": ("/v1/completions", {"prompt": "One, two,", "max_tokens": 8, "ignore_eos": True}),
    "minilm": ("/v1/embeddings", {"input": TEXT}),
}


def test_it_sheds_a_thread_and_says_so(serve):
    server = serve(THREADS=2)
    for model, (path, body) in REQUESTS.items():
        weights.install(server, model)
        server.http.post(f"/admin/models/{model}/load").raise_for_status()
        for thread in psutil.Process(server.workers(model)[0]["pid"]).threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {min(allowed_cpus())})

        def shows_one_thread(model=model, path=path, body=body):
            server.http.post(path, json={"model": model, **body}).raise_for_status()
            if server.workers(model)[0]["threads_in_use"] != 1:
                return False
            return any(model in row and " 1/2 " in row for row in server.cli("ps").stdout.splitlines())

        wait_for(shows_one_thread, 120)
        assert server.workers(model)[0]["threads"] == 2
