"""Which models are loaded, for how long, and whose requests wait."""

import time

from tests.support.server import wait_for
from tests.support.supervision import (
    Stream,
    add_troubled,
    error_of,
    has_ended,
    process_of,
    reports_of,
    requests_of,
    wait_for_requests,
    worker_of,
)

SETTINGS = {"SHUTDOWN_GRACE": "1s", "MAX_QUEUE": 2, "QUEUE_TIMEOUT": "4s"}


def loaded(server):
    return {worker["model"] for worker in server.workers()}


def test_the_idle_clock_starts_when_the_last_request_ends(server):
    release = add_troubled(server, "brief", keep_alive="1s")
    long = Stream(server, "brief")
    assert server.chat("brief", max_tokens=1).status_code == 200
    time.sleep(1.5)
    assert worker_of(server, "brief")["expires_at"] is None

    released_at = time.monotonic()
    release.touch()

    assert long.ending() == "stop"
    wait_for(lambda: not server.workers("brief"))
    assert time.monotonic() - released_at >= 1
    assert reports_of(server, "brief") == []


def test_a_model_shows_as_unloaded_only_once_its_processes_are_gone(server):
    add_troubled(server, "stubborn", {"stubborn": True}, keep_alive=0)
    stream = Stream(server, "stubborn")
    worker = process_of(server, "stubborn")
    (child,) = worker.children()

    stream.close()

    wait_for(lambda: not server.workers("stubborn"))
    assert not worker.is_running()
    assert has_ended(child)


def test_an_edit_starts_a_new_worker_while_the_old_one_finishes(server):
    release = add_troubled(server, "edited")
    running, old = Stream(server, "edited"), process_of(server, "edited")

    add_troubled(server, "edited", {"piece_bytes": 3})

    assert server.chat("edited", max_tokens=1).json()["choices"][0]["message"]["content"] == "..."
    assert [worker["state"] for worker in server.workers("edited")] == ["draining", "ready"]
    release.touch()
    assert running.ending() == "stop"
    wait_for(lambda: has_ended(old))


def test_an_unload_during_the_load_wakes_its_waiters(server, background):
    add_troubled(server, "unwanted", {"load": "hang"})
    waiting = background(server.chat, "unwanted")
    worker = process_of(server, "unwanted")
    assert server.http.post("/admin/models/unwanted/unload").json()["was_loaded"]
    assert "unloaded while loading" in error_of(waiting.result(), 503, "model_load_failed")["message"]
    assert has_ended(worker)


def test_the_queue_is_bounded_in_length_and_in_time(server, background):
    add_troubled(server, "full", parallel=1)
    add_troubled(server, "free")
    server.chat("free", max_tokens=1)
    running = Stream(server, "full")
    queued = [background(server.chat, "full") for _ in range(2)]
    wait_for_requests(server, "full", 2, "queued")

    refusal = server.chat("full")

    assert "MAX_QUEUE" in error_of(refusal, 429, "queue_full")["message"]
    assert refusal.headers["retry-after"] == "1"
    assert server.chat("free", max_tokens=1).status_code == 200
    for reply in queued:
        assert "QUEUE_TIMEOUT" in error_of(reply.result(), 504, "queue_timeout")["message"]
    running.close()


def test_a_request_for_a_job_that_the_backend_lacks_is_refused(server):
    add_troubled(server, "talker")
    refusal = server.http.post("/v1/embeddings", json={"model": "talker", "input": "Hi"})
    assert "it can do: chat" in error_of(refusal, 400, "unsupported_operation")["message"]


def test_the_least_recently_used_idle_model_makes_room(serve):
    server = serve(MAX_LOADED_MODELS=2)
    for name in "abc":
        add_troubled(server, name)
    for name in "abac":
        assert server.chat(name, max_tokens=1).status_code == 200
    assert loaded(server) == {"a", "c"}

    oldest_but_busy = Stream(server, "a")
    server.chat("c", max_tokens=1)
    server.chat("b", max_tokens=1)

    assert loaded(server) == {"a", "b"}
    oldest_but_busy.close()


def test_waiting_requests_are_grouped_by_model(serve, background):
    server = serve(MAX_LOADED_MODELS=1, SWAP_WAIT="5m")
    release = add_troubled(server, "a", parallel=1)
    add_troubled(server, "b", parallel=1)
    running, replies = Stream(server, "a"), []
    for name in "babab":
        replies.append(background(server.chat, name, max_tokens=1))
        wait_for(lambda: len(server.get("/admin/requests")) == len(replies) + 1)
    assert loaded(server) == {"a"}

    release.touch()

    assert running.ending() == "stop"
    assert [reply.result().status_code for reply in replies] == [200] * 5
    assert [each["model"] for each in reversed(server.get("/admin/requests/recent"))] == list("aaabbb")
    assert server.log.count("Loaded '") == 2


def test_a_model_in_constant_demand_gives_way_after_the_longest_wait(serve, background):
    server = serve(MAX_LOADED_MODELS=1, SWAP_WAIT="1s")
    add_troubled(server, "popular", parallel=2)
    add_troubled(server, "lone")

    def keep_asking():
        statuses = set()
        while not (lone and lone.done()):
            statuses.add(server.chat("popular", max_tokens=10).status_code)
        return statuses

    lone = None
    crowd = [background(keep_asking) for _ in range(4)]
    wait_for(lambda: requests_of(server, "popular", "decode"))
    lone = background(server.chat, "lone", max_tokens=1)

    assert lone.result(60).json()["llamayard"]["queue_ms"] >= 1000
    assert [statuses.result() for statuses in crowd] == [{200}] * 4


def test_a_pinned_model_never_makes_room(serve):
    server = serve(MAX_LOADED_MODELS=1, KEEP_ALIVE=0)
    add_troubled(server, "kept", pinned=True)
    add_troubled(server, "other")
    server.chat("kept", max_tokens=1)
    assert "pinned" in error_of(server.chat("other"), 503, "model_load_failed")["message"]
    assert loaded(server) == {"kept"}
