"""Limits, deadlines, request ids and the log line."""

import gzip
import json
import socket

import pytest

from tests.support.server import HI, Server, wait_for

CHAT = "/v1/chat/completions"
BODY = json.dumps({"model": "quick", "messages": HI}).encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("endpoint_app"), UPLOAD_LIMIT="1", CLIENT_TIMEOUT="2", LOG_JSON="true"
    )
    server.add_scripted("quick")
    server.add_scripted("flood", {"tokens": ["x" * 800], "repeat": 500_000})
    yield server.start()
    server.stop()


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def head(length, *headers):
    return "\r\n".join(
        [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers, "\r\n"]
    ).encode()


def logged(server, request_id):
    entries = map(json.loads, server.log.splitlines())
    return [entry for entry in entries if entry.get("request_id") == request_id]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "no body"),
        (b"{", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"a":' * 5000 + b"1" + b"}" * 5000, "deeper than 200"),
        (b'{"model": "quick"}', "messages is required"),
        (b'{"model": "quick", "messages": [{"role": "user", "content": 5}]}', "messages[0].content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_400_that_says_why(server, body, words):
    response = server.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert words in response.json()["error"]["message"]


def test_a_body_needs_no_content_type_and_may_start_with_a_bom(server):
    assert server.http.post(CHAT, content=b"\xef\xbb\xbf" + BODY).status_code == 200


def test_a_body_survives_an_offer_to_upgrade_to_http2(server):
    with connect(server, head(len(BODY), "Connection: Upgrade", "Upgrade: h2c") + BODY) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_an_oversized_body_is_refused_announced_or_not(server):
    with connect(server, head(10**12)) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    response = server.http.post(CHAT, content=(b" " * 100_000 for _ in range(12)))
    assert response.status_code == 413
    assert "UPLOAD_LIMIT" in response.json()["error"]["message"]


def test_a_compressed_body_is_refused(server):
    assert (
        server.http.post(CHAT, content=gzip.compress(BODY), headers={"content-encoding": "gzip"}).status_code
        == 415
    )


def test_a_client_that_stops_sending_is_timed_out(server):
    with (
        connect(server, b"POST / HTTP/1.1\r\nHost: loc") as in_headers,
        connect(server, head(9) + b"{") as in_body,
    ):
        assert in_body.recv(100).startswith(b"HTTP/1.1 408")
        assert in_headers.recv(100) == b""


def test_a_client_that_stops_reading_is_cut_off_and_its_work_cancelled(server):
    body = json.dumps({"model": "flood", "messages": HI, "stream": True}).encode()
    with connect(server, head(len(body), "X-Request-Id: deaf") + body):
        (entry,) = wait_for(lambda: logged(server, "deaf"))
        assert entry["error"] == "client_timeout"
        wait_for(lambda: server.get("/admin/requests") == [])


def test_a_request_id_is_accepted_returned_and_logged_once(server):
    response = server.http.post(CHAT, content=BODY, headers={"x-request-id": "trace-7"})
    assert response.headers["x-request-id"] == response.json()["llamayard"]["request_id"] == "trace-7"
    (entry,) = wait_for(lambda: logged(server, "trace-7"))
    assert (entry["path"], entry["status"], entry["model"], entry["completion_tokens"]) == (
        CHAT,
        200,
        "quick",
        2,
    )


def test_an_unsafe_request_id_is_replaced(server):
    assert (
        server.http.get("/version", headers={"x-request-id": 'a b"'})
        .headers["x-request-id"]
        .startswith("req-")
    )


def test_unknown_routes_and_methods_answer_in_the_dialects_shape(server):
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "not_found"
    assert isinstance(server.http.get("/api/nothing").json()["error"], str)
    response = server.http.get(CHAT)
    assert response.status_code == 405
    assert "Use POST" in response.json()["error"]["message"]


def test_a_path_cannot_forge_a_log_line(serve):
    server = serve()
    server.http.get("/x%0Aforged%1B[31m%E2%80%A8")
    (line,) = wait_for(lambda: [line for line in server.log.splitlines() if "forged" in line])
    assert "status=404" in line
    assert "\x1b" not in line
