import time

from tests.support.server import wait_for
from tests.support.supervision import (
    Stream,
    add_troubled,
    error_of,
    reports_of,
    requests_of,
    send_unread,
    wait_for_requests,
    worker_of,
)

SETTINGS = {"STALL_TIMEOUT": "3s", "CLIENT_TIMEOUT": "8s"}


def wait_until_free(server, model):
    """Both the gateway and the backend have let go."""
    wait_for_requests(server, model, 0)
    wait_for(lambda: worker_of(server, model)["counters"]["calls"] == 0)
    assert worker_of(server, model)["active"] == 0


def test_a_dropped_stream_frees_its_slot_every_time(server):
    add_troubled(server, "single", parallel=1)
    pids = set()
    for _ in range(10):
        stream = Stream(server, "single")
        stream.read_text()
        stream.close()
        assert server.chat("single", max_tokens=1).status_code == 200
        pids.add(worker_of(server, "single")["pid"])
    assert len(pids) == 1
    wait_until_free(server, "single")


def test_an_unstreamed_request_stops_when_its_client_leaves(server):
    add_troubled(server, "whole")
    with send_unread(server, "whole"):
        wait_for_requests(server, "whole", 1, "decode")
    wait_until_free(server, "whole")


def test_a_client_that_leaves_the_queue_is_never_served(server):
    release = add_troubled(server, "busy", parallel=1)
    running = Stream(server, "busy")
    with send_unread(server, "busy"):
        (queued,) = wait_for_requests(server, "busy", 1, "queued")
    wait_for_requests(server, "busy", 1)
    release.touch()
    assert running.ending() == "stop"
    (record,) = [each for each in server.get("/admin/requests/recent") if each["id"] == queued["id"]]
    assert (record["outcome"], record["completion_tokens"]) == ("cancelled", 0)


def test_a_client_that_leaves_during_the_load_does_not_end_it(server):
    add_troubled(server, "loading", {"load": "report", "load_s": 1})
    with send_unread(server, "loading"):
        pid = worker_of(server, "loading")["pid"]
    assert server.chat("loading", max_tokens=1).status_code == 200
    assert worker_of(server, "loading")["pid"] == pid


def test_an_administrator_lists_and_cancels(server, background):
    add_troubled(server, "watched", parallel=1)
    stream = Stream(server, "watched")
    stream.read_text()
    waiting = background(server.chat, "watched")
    running, queued = wait_for_requests(server, "watched", 2)
    assert (running["id"], running["phase"], running["prompt_tokens"]) == (stream.id, "decode", 7)
    assert running["completion_tokens"] > 0
    assert (queued["phase"], queued["completion_tokens"]) == ("queued", 0)

    server.http.delete(f"/admin/requests/{queued['id']}").raise_for_status()
    server.http.delete(f"/admin/requests/{stream.id}").raise_for_status()

    error_of(waiting.result(), 499, "request_cancelled")
    assert stream.ending()["code"] == "request_cancelled"
    wait_until_free(server, "watched")


def test_requests_that_share_an_id_stay_apart(server):
    release = add_troubled(server, "twins")
    first, second = (Stream(server, "twins", headers={"x-request-id": "same"}) for _ in range(2))
    first.close()
    wait_for_requests(server, "twins", 1)
    release.touch()
    assert second.ending() == "stop"


def test_a_client_that_stops_reading_blocks_no_one_and_is_cut_off(server):
    piece_bytes = 16 * 1024
    add_troubled(server, "flood", {"piece_bytes": piece_bytes, "delay_s": 0})

    def written_bytes():
        return requests_of(server, "flood")[0]["completion_tokens"] * piece_bytes

    def has_paused():
        before = written_bytes()
        time.sleep(0.5)
        return written_bytes() == before > 0

    with send_unread(server, "flood", stream=True):
        wait_for_requests(server, "flood", 1, "decode")
        wait_for(has_paused)
        # Nearly all of this lies in the kernel's socket buffers.
        assert written_bytes() < 16 * 2**20
        assert server.chat("flood", max_tokens=2).status_code == 200
        wait_until_free(server, "flood")
    assert reports_of(server, "flood") == []
    assert "error=client_timeout" in server.log


def test_a_paused_reply_gives_up_the_only_slot(serve):
    server = serve(CLIENT_TIMEOUT="10m")
    add_troubled(server, "polite", {"piece_bytes": 2**16, "delay_s": 0, "pauses": True}, parallel=1)
    with send_unread(server, "polite", stream=True):
        wait_for_requests(server, "polite", 1, "decode")
        assert server.chat("polite", max_tokens=1).status_code == 200
        assert len(requests_of(server, "polite")) == 1
