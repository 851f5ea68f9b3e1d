import json
import os
import signal

import openai
import psutil
import pytest

from tests.support.native_faults import compile_library, needs_glibc
from tests.support.server import HI, wait_for
from tests.support.supervision import (
    Stream,
    add_troubled,
    error_of,
    process_of,
    report_named_in,
    reports_of,
    wait_for_requests,
    worker_of,
)


def test_a_worker_starts_once_and_only_when_asked(serve, background):
    server = serve()
    server.add_scripted("lazy")
    assert [model["id"] for model in server.get("/v1/models")["data"]] == ["lazy"]
    assert psutil.Process(server.process.pid).children() == []

    replies = [background(server.chat, "lazy") for _ in range(24)]

    assert {reply.result().status_code for reply in replies} == {200}
    assert psutil.Process(server.process.pid).children() == [process_of(server, "lazy")]
    assert server.log.count("Loaded 'lazy'") == 1
    maps = psutil.Process(server.process.pid).memory_maps()
    assert not [area.path for area in maps if "_raylet" in area.path or "libllama" in area.path]


@pytest.mark.parametrize(
    ("name", "diagnosis", "words"),
    [
        ("SIGSEGV", "killed", "its own code did not fault"),
        ("SIGILL", "killed", "its own code did not fault"),
        ("SIGBUS", "killed", "its own code did not fault"),
        ("SIGKILL", "killed", "no kill for lack of memory"),
        ("SIGTERM", "killed", "another process"),
        pytest.param("SIGABRT", "killed", f"sent it that signal (process {os.getpid()})", id="SIGABRT"),
    ],
)
def test_a_signal_is_named_to_every_client_in_flight(server, background, name, diagnosis, words):
    add_troubled(server, name)
    stream = Stream(server, name, [{"role": "user", "content": "my secret plan"}])
    whole = background(server.chat, name)
    wait_for_requests(server, name, 2, "decode")
    worker = process_of(server, name)

    worker.send_signal(signal.Signals[name])

    error = error_of(whole.result(), 502, "worker_crashed")
    assert stream.ending() == error
    assert name in error["message"]
    report = report_named_in(server, error)
    assert (report["signal"], report["diagnosis"], report["phase"]) == (name, diagnosis, "decode")
    assert words in report["cause"]
    assert (report["pid"], report["settings"]["threads"]) == (worker.pid, 1)
    assert [request["prompt_tokens"] for request in report["requests"]] == [7, 7]
    assert "secret plan" not in json.dumps(report)
    assert report["fault"] is None
    if name not in ("SIGKILL", "SIGTERM"):
        assert "troubled.py" in report["stack"]
        assert "libc" in report["native_stack"]


def test_a_report_holds_no_text_that_a_backend_printed_or_raised(server):
    add_troubled(server, "gossip", {"gossip": True})
    refusal = server.chat("gossip", [{"role": "user", "content": "The treasure lies under the quince"}])
    error_of(refusal, 500, "internal_error")

    process_of(server, "gossip").kill()

    (report,) = wait_for(lambda: reports_of(server, "gossip"))
    assert not any(word in json.dumps(report) for word in ("treasure", "quince"))
    assert all(word in report["log_tail"] for word in ("withheld", "Working", "KeyError", "in submit"))


def test_the_openai_client_raises_in_the_middle_of_a_stream(server):
    server.add_scripted("quitter", {"tokens": ["a", "b", "c"], "exit_after": 2})
    chunks = []
    with pytest.raises(openai.APIError, match=r"exited with code 1: the cause is unknown.*crash-"):
        chunks.extend(server.openai.chat.completions.create(model="quitter", messages=HI, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ab"
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)
    assert server.chat("quitter", max_tokens=1).status_code == 200


def test_a_crash_costs_only_the_requests_that_ran_on_that_worker(server, background):
    add_troubled(server, "narrow", parallel=1)
    release = add_troubled(server, "bystander")
    running, other = Stream(server, "narrow"), Stream(server, "bystander")
    queued = [background(server.chat, "narrow", max_tokens=2) for _ in range(3)]
    wait_for_requests(server, "narrow", 3, "queued")
    first, bystander = process_of(server, "narrow"), process_of(server, "bystander")

    first.kill()

    assert running.ending()["code"] == "worker_crashed"
    assert [reply.result().status_code for reply in queued] == [200] * 3
    assert process_of(server, "narrow") != first
    release.touch()
    assert other.ending() == "stop"
    assert process_of(server, "bystander") == bystander


def test_a_request_that_a_dead_worker_never_saw_goes_to_the_next(server, background):
    add_troubled(server, "deaf")
    server.chat("deaf", max_tokens=1)
    worker = process_of(server, "deaf")
    worker.suspend()
    reply = background(server.chat, "deaf", max_tokens=1)
    wait_for_requests(server, "deaf", 1)

    worker.kill()

    assert reply.result().status_code == 200
    assert len(reports_of(server, "deaf")) == 1


def test_a_signal_during_the_load_is_reported_with_the_load_phase(server, background):
    add_troubled(server, "unborn", {"load": "hang"})
    replies = [background(server.chat, "unborn") for _ in range(3)]
    wait_for_requests(server, "unborn", 3, "loading")
    wait_for(lambda: worker_of(server, "unborn")["phase"] == "weights")

    process_of(server, "unborn").send_signal(signal.SIGSEGV)

    errors = [error_of(reply.result(), 502, "worker_crashed") for reply in replies]
    (report,) = reports_of(server, "unborn")
    assert [report_named_in(server, error) for error in errors] == [report] * 3
    assert (report["phase"], report["load_phase"]) == ("loading", "weights")


@pytest.mark.parametrize(
    ("words", "diagnosis"),
    [
        ("ggml/src/ggml.c:1720: GGML_ASSERT(n_tokens <= n_batch) failed", "ggml_assert"),
        ("CUDA error: out of memory", "gpu_out_of_memory"),
    ],
)
def test_the_last_words_before_an_abort_give_the_cause(server, words, diagnosis):
    add_troubled(server, diagnosis, {"last_words": words})
    report = report_named_in(server, error_of(server.chat(diagnosis), 502, "worker_crashed"))
    assert (report["signal"], report["diagnosis"]) == ("SIGABRT", diagnosis)
    assert words in report["cause"]
    assert words in report["log_tail"]


@needs_glibc
def test_a_fault_is_reported_with_its_function(server, tmp_path):
    library = compile_library(tmp_path, "static void tile(void) { ILLEGAL; } void work(void) { tile(); }")
    add_troubled(server, "faulty", {"library": str(library)})
    error = error_of(server.chat("faulty"), 502, "worker_crashed")
    report = report_named_in(server, error)
    assert "illegal instruction in tile (libfaulty.so+0x" in error["message"]
    assert (report["diagnosis"], report["fault"]["function"]) == ("sigill", "tile")
    assert report["fault"]["frames"][1].startswith("work (")
    assert "Faulting" not in report["log_tail"]


def test_a_missing_library_is_named(server):
    add_troubled(server, "unlinked", {"library": "libcudart.so.99"})
    report = report_named_in(server, error_of(server.chat("unlinked"), 503, "model_load_failed"))
    assert report["diagnosis"] == "missing_library"
    assert "libcudart.so.99" in report["cause"]
    assert "unlinked: missing_library in phase loading" in server.cli("crashes").stdout


@pytest.mark.parametrize(
    ("name", "script", "tries"),
    [("ill-load", {"exit_at_load": True}, 3), ("ill-decode", {"exit_after": 0}, 5)],
)
def test_a_crash_loop_fails_fast_until_the_config_changes(server, name, script, tries):
    server.add_scripted(name, {"signal": "SIGILL", **script})
    for _ in range(tries):
        message = error_of(server.chat(name), 502, "worker_crashed")["message"]
        assert all(words in message for words in ("SIGILL", "raised that signal itself", "doctor"))

    refusal = server.chat(name)

    message = error_of(refusal, 503, "model_load_failed")["message"]
    assert all(words in message for words in ("crash loop", "SIGILL", "llamayard doctor", "crash-"))
    assert 0 < int(refusal.headers["retry-after"]) <= 60
    assert (len(reports_of(server, name)), server.workers(name)) == (tries, [])
    server.add_scripted(name)
    assert server.chat(name).status_code == 200


def test_a_crash_loop_gets_another_try_after_the_cool_down(serve, tmp_path):
    server = serve(CRASH_COOLDOWN="4s")
    add_troubled(server, "unlucky", {"library": str(tmp_path / "absent.so")})
    wait_for(lambda: "crash loop" in server.chat("unlucky").text)
    before = len(reports_of(server, "unlucky"))

    wait_for(lambda: "crash loop" not in server.chat("unlucky").text)

    assert len(reports_of(server, "unlucky")) == before + 1


def test_an_idle_crash_is_reported_and_the_report_outlives_the_server(serve):
    server = serve()
    for name in ("stopped", "killed"):
        server.add_scripted(name)
        server.chat(name)
    server.http.post("/admin/models/stopped/unload").raise_for_status()
    process_of(server, "killed").kill()
    (report,) = wait_for(lambda: server.get("/admin/crashes"))
    assert (report["model"], report["phase"], report["requests"]) == ("killed", "idle", [])
    assert server.chat("killed").status_code == 200

    server.restart()

    assert server.get("/admin/crashes") == [report]
    assert json.loads(server.cli("crashes", "--json").stdout) == [report]
