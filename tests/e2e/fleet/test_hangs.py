import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.native_faults import compile_library
from tests.support.server import wait_for
from tests.support.supervision import (
    Stream,
    add_troubled,
    error_of,
    has_ended,
    process_of,
    report_named_in,
    reports_of,
    troubled_server,
    wait_for_requests,
    worker_of,
)

SETTINGS = {"STALL_TIMEOUT": "3s", "LOAD_TIMEOUT": "3s"}


@pytest.fixture(scope="module")
def loads(tmp_path_factory):
    """Each kind of slow load takes seconds, so they all run at once. Gives the server and its answers."""
    server = troubled_server(tmp_path_factory.mktemp("loads"), **SETTINGS).start()
    scripts = {manner: {"load": manner, "load_s": 5} for manner in ("hang", "spin", "report", "grow")}
    if shutil.which("cc"):
        # No driver is here, so a library under its compiler's name stands in.
        source = "int pause(void); void work(void) { for (;;) pause(); }"
        library = compile_library(server.folder, source, name="libnvidia-ptxjitcompiler.so.1")
        scripts["ptx"] = {"library": str(library)}
    with ThreadPoolExecutor(len(scripts)) as threads:
        for name, script in scripts.items():
            add_troubled(server, name, script)
        yield server, {name: threads.submit(server.chat, name, max_tokens=1) for name in scripts}
    server.stop()


def test_a_load_shows_its_phase_and_progress(loads):
    server, replies = loads
    worker = wait_for(lambda: (each := worker_of(server, "report"))["phase"] == "context" and each)
    assert worker["state"] == "loading"
    wait_for(lambda: worker_of(server, "report")["progress"] > worker["progress"])
    assert replies["report"].result().json()["llamayard"]["load_ms"] > 5000
    assert "Loading 'report': context, " in server.log


@pytest.mark.parametrize("manner", ["report", "grow"])
def test_a_load_that_advances_may_outlast_the_timeout(loads, manner):
    assert loads[1][manner].result().status_code == 200


@pytest.mark.parametrize("manner", ["hang", "spin"])
def test_a_stuck_load_is_killed_with_its_stack_taken(loads, manner):
    server, replies = loads
    report = report_named_in(server, error_of(replies[manner].result(), 504, "worker_stalled"))
    assert (report["diagnosis"], report["phase"], report["load_phase"]) == (
        "load_stalled",
        "loading",
        "weights",
    )
    assert "LOAD_TIMEOUT" in report["remedy"]
    assert "load_slowly" in report["stack"]
    assert server.workers(manner) == []


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_load_stuck_in_the_ptx_compiler_is_named(loads):
    server, replies = loads
    report = report_named_in(server, error_of(replies["ptx"].result(), 504, "worker_stalled"))
    assert "PTX compiler" in report["cause"]
    assert "BUILD_TYPE=cublas" in report["remedy"]
    assert "libnvidia-ptxjitcompiler.so.1(work" in report["native_stack"]


def test_a_step_that_hangs_is_caught_though_the_worker_still_answers(server):
    add_troubled(server, "wedged", {"hang_after": 3})
    stream = Stream(server, "wedged")
    worker = process_of(server, "wedged")

    error = stream.ending()

    report = report_named_in(server, error)
    assert (error["code"], report["diagnosis"], report["phase"]) == ("worker_stalled", "stalled", "decode")
    assert "block_in_native_code" in report["stack"]
    assert "pause" in report["native_stack"]
    assert has_ended(worker)


def test_a_frozen_worker_is_killed_and_its_queue_moves_on(server, background):
    add_troubled(server, "frozen", parallel=1)
    running = background(server.chat, "frozen")
    wait_for_requests(server, "frozen", 1, "decode")
    queued = background(server.chat, "frozen", max_tokens=1)
    wait_for_requests(server, "frozen", 2)
    worker = process_of(server, "frozen")

    worker.suspend()

    report = report_named_in(server, error_of(running.result(), 504, "worker_stalled"))
    assert "SIGSTOP" in report["cause"]
    assert "troubled.py" in report["stack"]
    assert has_ended(worker)
    assert queued.result().status_code == 200


def test_a_worker_frozen_while_idle_fails_its_next_request_in_time(server):
    add_troubled(server, "sleeper")
    server.chat("sleeper", max_tokens=1)
    process_of(server, "sleeper").suspend()
    error_of(server.chat("sleeper", max_tokens=1), 504, "worker_stalled")
    assert server.chat("sleeper", max_tokens=1).status_code == 200


def test_clients_that_give_up_early_do_not_hide_a_stall(server):
    add_troubled(server, "abandoned", {"hang_after": 2})
    stream = Stream(server, "abandoned")
    wait_for(lambda: wait_for_requests(server, "abandoned", 1)[0]["completion_tokens"] == 2)
    stream.close()
    (report,) = wait_for(lambda: reports_of(server, "abandoned"))
    assert report["diagnosis"] == "stalled"


def test_a_backend_that_forgets_a_request_has_stalled(server):
    # This backend never says that it is busy.
    server.add_scripted("forgetful", {"delay_s": 600})
    error_of(server.chat("forgetful"), 504, "worker_stalled")


def test_slow_steps_are_no_stall(server):
    add_troubled(server, "plodding", {"delay_s": 0.5})
    assert server.chat("plodding", max_tokens=9).json()["usage"]["completion_tokens"] == 9
