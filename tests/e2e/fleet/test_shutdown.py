import os

import psutil
import pytest

from tests.support.server import wait_for
from tests.support.supervision import (
    Stream,
    add_troubled,
    error_of,
    has_ended,
    process_of,
    wait_for_requests,
    worker_of,
)


def test_sigterm_lets_running_and_queued_requests_end(serve, background):
    server = serve(SHUTDOWN_GRACE="2m")
    release = add_troubled(server, "slow", parallel=1)
    running = Stream(server, "slow")
    queued = background(server.chat, "slow", max_tokens=1)
    wait_for_requests(server, "slow", 2)
    worker = process_of(server, "slow")

    server.process.terminate()
    wait_for(lambda: "stopping;" in server.log)
    release.touch()

    assert running.ending() == "stop"
    assert queued.result().status_code == 200
    assert server.process.wait(60) == 0
    assert has_ended(worker)
    assert not list(server.state.glob("crashes/*"))


def test_what_outlasts_the_grace_gets_a_named_error(serve, background):
    server = serve(SHUTDOWN_GRACE="1s")
    add_troubled(server, "endless", {"stubborn": True})
    add_troubled(server, "loading", {"load": "hang"})
    running, waiting = Stream(server, "endless"), background(server.chat, "loading")
    worker_of(server, "loading")
    family = psutil.Process(server.process.pid).children(recursive=True)

    server.process.terminate()

    assert running.ending()["code"] == "shutting_down"
    error_of(waiting.result(), 503, "shutting_down")
    assert server.process.wait(60) == 0
    assert [has_ended(process) for process in family] == [True] * 3


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux ends a frozen worker with its parent")
def test_no_worker_outlives_a_killed_gateway(serve, background):
    server = serve()
    add_troubled(server, "parent", {"stubborn": True})
    add_troubled(server, "frozen")
    add_troubled(server, "loading", {"load": "hang"})
    background(server.chat, "loading")
    worker_of(server, "loading")
    for name in ("parent", "frozen"):
        server.chat(name, max_tokens=1)
    process_of(server, "frozen").suspend()
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert len(family) == 4
    folders = {process.cwd() for process in family}

    server.process.kill()

    wait_for(lambda: all(map(has_ended, family)))
    server.start()
    wait_for(lambda: not any(map(os.path.exists, folders)))
