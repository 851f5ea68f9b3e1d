"""A worker with two threads finds itself on one core."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from backends.threads.meter import allowed_cpus
from tests.support import weights
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(allowed_cpus()) < 2, reason="It needs Linux and two cores"
)
COMPLETION = "/v1/completions", {"prompt": "One, two,", "max_tokens": 8, "ignore_eos": True}
EMBEDDING = "/v1/embeddings", {"input": " apple" * 100}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("threads"), THREADS=2)
    yield server.start()
    server.stop()


def load_on_one_core(server, model):
    server.http.post(f"/admin/models/{model}/load").raise_for_status()
    for thread in psutil.Process(server.workers(model)[0]["pid"]).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {min(allowed_cpus())})


def threads_after(server, model, path, body):
    server.http.post(path, json={"model": model, **body}).raise_for_status()
    return server.workers(model)[0]["threads_in_use"]


@pytest.mark.parametrize(("model", "job"), [("smollm2", COMPLETION), ("minilm", EMBEDDING)])
def test_it_sheds_a_thread_and_says_so(server, model, job):
    weights.install(server, model)
    load_on_one_core(server, model)

    def shows_one_thread():
        if threads_after(server, model, *job) != 1:
            return False
        return any(model in row and " 1/2 " in row for row in server.cli("ps").stdout.splitlines())

    wait_for(shows_one_thread, 120)
    assert server.workers(model)[0]["threads"] == 2


def test_a_config_for_repeatable_output_keeps_its_threads(server, smollm2):
    server.add_model("exact", smollm2, parallel=1, prompt_cache_all=False, speculation=False)
    load_on_one_core(server, "exact")
    assert [threads_after(server, "exact", *COMPLETION) for _ in range(3)] == [2, 2, 2]
