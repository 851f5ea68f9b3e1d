"""A server that fails costs one request, which gets a named error; a program is supervised."""

import asyncio
import itertools
import json

import psutil
import pytest

from backends.call import Call
from backends.errors import WorkerError
from backends.external.http import generation
from backends.external.http.proxy_call import ProxyCall
from backends.external.http.upstream import Upstream
from backends.protocol import worker_pb2 as pb
from tests.support.dialects import events, refusal
from tests.support.openai_server import OpenAiServer, chunk, stream, whole
from tests.support.server import wait_for

KEY = "upstream-secret-0123456789"
FAILED, MISCONFIGURED = "external_backend_failed", "external_backend_misconfigured"
PINGS = [b": ping\n\n", 0.05] * 600


def error(status, message, **headers):
    return whole(status, {"error": {"message": message}}, **headers)


FAULTS = {
    "key": (error(401, f"Bad key {KEY[:12]}"), 502, MISCONFIGURED, "EXTERNAL_HTTP_KEYS"),
    "model": (error(404, "The model `m` does not exist."), 502, MISCONFIGURED, "parameters.model"),
    "route": (whole(404, {"detail": "Not Found"}), 400, "unsupported_operation", "/chat/completions"),
    "redirect": (whole(307, b"", location="/v1/elsewhere"), 502, MISCONFIGURED, "HTTP 307"),
    "field": (error(400, "top_p is wrong"), 400, "invalid_request", "top_p is wrong"),
    "size": (whole(413, b"<h1>Too large</h1>"), 413, "request_too_large", "Too large"),
    "context": (error(400, "maximum context length is 9"), 400, "context_length_exceeded", "is 9"),
    "crash": (error(500, f"{'x' * 490} {KEY}\n\x1b[2J"), 502, FAILED, "(hidden)"),
    "page": (whole(200, b"<html>Sign in</html>"), 502, FAILED, "Sign in"),
    "cut": (stream(chunk(content="a")), 502, FAILED, "before the reply was complete"),
    "short": (whole(500, b"a", content_length="99"), 502, FAILED, "broke the connection"),
    "event": (stream(chunk(content="a"), {"error": {"message": "Engine died"}}), 502, FAILED, "Engine died"),
    "abort": (stream(chunk("abort")), 502, FAILED, "abort"),
    "not JSON": (stream(b"data: \xff{\n\n"), 502, FAILED, "cannot be read"),
    "deep": (stream(b"data: " + b"[" * 100_000 + b"\n"), 502, FAILED, "cannot be read"),
    "type": (stream(chunk(content=["a"])), 502, FAILED, "choices.0.delta.content"),
    "count": (stream(chunk(usage=(5, -1))), 502, FAILED, "completion_tokens"),
    "choice": (stream(chunk(index=1, content="a")), 502, FAILED, "choice 1"),
    "nameless": (stream(chunk(tool_calls=[{"index": 0}])), 502, FAILED, "without a name"),
    "long line": (stream(itertools.repeat(b"x" * 2**20, 64)), 502, FAILED, "32 MiB"),
    "endless": (stream(itertools.repeat(chunk(content="x" * 999), 999)), 502, FAILED, "beyond the limit"),
    "silent": (stream(chunk(content="a"), 60), 504, "external_backend_timeout", "nothing for 3 s"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_costs_one_request(front, upstream, fault):
    reply, status, code, words = FAULTS[fault]
    upstream.play(reply)
    found = refusal(front.chat("other", max_tokens=9), status)
    assert found["code"] == code
    assert words in found["message"] and KEY[:8] not in found["message"] and found["message"].isprintable()
    workers = front.workers("other")
    assert front.chat("other").status_code == 200
    assert [each["pid"] for each in front.workers("other")] == [each["pid"] for each in workers]


def test_a_busy_server_gives_429_with_its_wait_even_to_a_stream(front, upstream):
    upstream.play(error(429, "Slow down", retry_after="17"))
    response = front.chat("other", stream=True)
    assert (refusal(response, 429)["code"], response.headers["retry-after"]) == ("queue_full", "17")


def test_a_cut_stream_ends_with_an_error_event(front, upstream):
    upstream.play(stream(chunk(content="a")))
    assert events(front.chat("other", stream=True))[-1]["error"]["code"] == FAILED


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        ("wrongkey", MISCONFIGURED, "rejected its key"),
        ("wrongpath", MISCONFIGURED, "ends in /v1"),
        ("missing", "model_load_failed", "/no/such/program does not exist"),
    ],
)
def test_a_wrong_setting_fails_the_load(front, model, code, words):
    found = front.chat(model).json()["error"]
    assert found["code"] == code and words in found["message"] and KEY not in found["message"]


async def run_directly(url):
    http = pb.HttpSpec(url=f"{url}/v1", key=KEY, stall_timeout_s=1, queue_timeout_s=0.1)
    call = Call(pb.Request(generate=pb.Generate(completion=pb.Completion())))
    await generation.generate(ProxyCall(Upstream(pb.ModelSpec(http=http)), call))


@pytest.mark.slow
def test_pings_alone_do_not_keep_a_request_for_ever(upstream):
    upstream.play(stream(*PINGS))
    with pytest.raises(WorkerError) as failure:
        asyncio.run(run_directly(upstream.url))
    assert failure.value.code == "external_backend_timeout"


def test_a_server_that_is_down_is_named():
    server = OpenAiServer(KEY).start()
    server.stop()
    with pytest.raises(WorkerError, match=f"at {server.url}/v1 cannot be reached") as failure:
        asyncio.run(run_directly(server.url))
    assert failure.value.code == "external_backend_unreachable"


def running_program(front):
    assert front.chat("program").json()["choices"][0]["message"]["content"] == "Hello"
    (program,) = psutil.Process(front.workers("program")[0]["pid"]).children()
    return program


def has_ended(program):
    try:
        return program.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_program_gets_its_arguments_and_ends_when_it_is_unloaded(front):
    program = running_program(front)
    assert program.cmdline()[4:-1] == ["--model=m", "a b", "--host", "127.0.0.1", "--port"]
    front.cli("stop", "program").check_returncode()
    wait_for(lambda: has_ended(program))


@pytest.mark.parametrize(
    ("order", "words"), [("die now", "exited with code 7"), ("hang now", "no longer answers")]
)
def test_a_program_that_dies_or_hangs_is_reported_without_its_key_and_replaced(front, order, words):
    program = running_program(front)
    found = refusal(front.chat("program", [{"role": "user", "content": order}]), 502)
    assert found["code"] == "worker_crashed" and words in found["message"]
    wait_for(lambda: has_ended(program))
    assert running_program(front).pid != program.pid
    reports = "".join(path.read_text() for path in (front.state / "crashes").iterdir())
    shown = reports + json.dumps([front.get("/admin/workers"), front.get("/admin/models")])
    assert "and the key (hidden)" in reports and KEY not in shown
