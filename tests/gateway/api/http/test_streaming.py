"""Pings in silent streams, and streams that open before their request is accepted."""

import asyncio
import json
import socket
import sys
from contextlib import closing, contextmanager
from itertools import groupby
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest

from gateway.api.http import streaming
from gateway.api.openai.responses.output import ResponseWriter
from gateway.api.openai.responses.tools import Toolbox
from gateway.errors import YardError
from gateway.settings import Settings
from tests.support.dialects import PAINT, SCRIPTS, anthropic_client, events, lines, ollama_client
from tests.support.server import HI, Server, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

INTERVAL_S = 0.02
SLOW = {"delay_s": 0.2}
FROZEN = {"delay_s": 600}
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 50},
    "/api/chat": {"messages": HI},
    "/api/generate": {"prompt": "Hi"},
    "/completion": {"prompt": "Hi"},
}


def pinging_server(folder, interval_s, **env):
    server = Server(folder, **env)
    start = f"from gateway.api.http import streaming; streaming.PING_INTERVAL_S = {interval_s}; "
    start += "import runpy; runpy.run_module('gateway', run_name='__main__')"
    server.command = [sys.executable, "-P", "-c", start]
    server.add_scripted("slow", SLOW, parallel=1)
    server.add_scripted("frozen", FROZEN, parallel=1)
    return server.start()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (server := pinging_server(tmp_path_factory.mktemp("pings"), INTERVAL_S, QUEUE_TIMEOUT="0.3"))
    server.stop()


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    yield (server := pinging_server(folder, INTERVAL_S, QUEUE_TIMEOUT="0.4", OPEN_STREAM_AFTER="50ms"))
    server.stop()


def stream(server, path, model):
    return server.http.stream("POST", path, json={"model": model, "stream": True, **BODIES[path]})


def post(server, path, model):
    with stream(server, path, model) as response:
        response.read()
    return response


@contextmanager
def slot_taken(server):
    with stream(server, "/api/chat", "frozen"):
        wait_for(lambda: [each for each in server.get("/admin/requests") if each["prompt_tokens"]])
        yield
    wait_for(lambda: server.get("/admin/requests") == [])


def read_chat(server, model):
    with server.openai.chat.completions.stream(model=model, messages=HI) as chunks:
        return chunks.get_final_completion().choices[0].message.content


def read_completion(server, model):
    chunks = server.openai.completions.create(model=model, prompt="Hi", stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def read_response(server, model):
    with server.openai.responses.stream(model=model, input="Hi") as chunks:
        return chunks.get_final_response().output_text


def read_message(server, model):
    with anthropic_client(server).messages.stream(model=model, messages=HI, max_tokens=50) as chunks:
        return chunks.get_final_text()


def read_ollama_chat(server, model):
    return "".join(chunk.message.content for chunk in ollama_client(server).chat(model, HI, stream=True))


def read_ollama_generate(server, model):
    return "".join(chunk.response for chunk in ollama_client(server).generate(model, "Hi", stream=True))


READERS = [read_chat, read_completion, read_response, read_message, read_ollama_chat, read_ollama_generate]


@pytest.mark.parametrize(
    ("path", "ping"),
    [
        ("/v1/chat/completions", '"delta":{},"logprobs":null,"finish_reason":null'),
        ("/v1/completions", ": ping"),
        ("/v1/responses", "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
        ("/api/chat", '"content":""},"done":false'),
        ("/api/generate", '"response":"","done":false'),
        ("/completion", ": ping"),
    ],
)
def test_pings_go_on_before_the_first_token_and_leaving_still_cancels(server, path, ping):
    with stream(server, path, "frozen") as response:
        pings = (line for line in response.iter_lines() if ping in line)
        assert len([next(pings) for _ in range(4)]) == 4
    wait_for(lambda: server.get("/admin/requests") == [])


@pytest.mark.parametrize("read", READERS)
def test_pings_add_nothing_to_what_an_official_client_reads(server, read):
    assert read(server, "slow") == "Hello there"


def test_a_held_back_call_has_pings(server):
    server.add_scripted("caller", SCRIPTS["caller"] | {"delay_s": 0.03})
    chunks = lines(server.http.post("/api/chat", json={"model": "caller", "messages": HI, "tools": [PAINT]}))
    kinds = ["call" if "tool_calls" in each["message"] else each["message"]["content"] for each in chunks]
    assert kinds[kinds.index("call") - 1] == ""
    assert kinds.count("call") == 2


def test_a_responses_ping_holds_the_output_so_far_and_takes_its_number(server):
    sent = events(post(server, "/v1/responses", "slow"))
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    outputs = [event["response"]["output"] for event in sent if event["type"] == "response.in_progress"]
    assert outputs[0] == []
    assert ("in_progress", "Hello") in [
        (item["status"], item["content"][0]["text"]) for output in outputs for item in output
    ]


def test_a_responses_ping_leaves_out_a_call_that_is_still_held_back(server):
    call = ['<tool_call>\n{"name": "local_shell", "arguments": {"command": ', '["ls"]}}', "\n</tool_call>"]
    server.add_scripted("shell", SLOW | {"tokens": call})
    body = {"model": "shell", "input": "Hi", "stream": True, "tools": [{"type": "local_shell"}]}
    *earlier, last = events(server.http.post("/v1/responses", json=body))
    assert [item["type"] for item in last["response"]["output"]] == ["local_shell_call"]
    pings = [event for event in earlier[2:] if event["type"] == "response.in_progress"]
    assert {len(ping["response"]["output"]) for ping in pings} == {0}


def test_an_open_anthropic_block_gets_empty_deltas(server):
    sent = events(post(server, "/v1/messages", "slow"))
    texts = [event["delta"]["text"] for event in sent if event["type"] == "content_block_delta"]
    assert [text for text, _ in groupby(texts)][:3] == ["Hello", "", " there"]


def test_a_choice_that_has_finished_gets_no_ping(server):
    choices = [chunk["choices"][0] for chunk in events(server.chat("slow", n=2, stream=True))]
    assert [each["finish_reason"] for each in choices if each["index"] == 0][-1] == "stop"


@pytest.mark.parametrize("path", BODIES)
def test_a_request_that_waits_stays_silent_and_keeps_its_status(server, path):
    with slot_taken(server):
        assert post(server, path, "frozen").status_code == 504


@pytest.mark.parametrize("read", READERS)
def test_a_stream_that_opened_early_gets_its_refusal_as_an_error_event(proxied, read):
    with (
        slot_taken(proxied),
        pytest.raises(
            (openai.APIError, anthropic.APIError, ollama.ResponseError), match="QUEUE_TIMEOUT"
        ) as end,
    ):
        read(proxied, "frozen")
    assert getattr(end.value, "status_code", 200) in (200, -1)


def test_a_response_that_opened_early_fails_with_a_code_that_codex_knows(proxied):
    with slot_taken(proxied):
        *_, failed, error = events(post(proxied, "/v1/responses", "frozen"))
    assert (failed["response"]["error"]["code"], error["code"]) == ("server_error", "queue_timeout")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("context_length_exceeded", "context_length_exceeded"),
        ("queue_full", "rate_limit_exceeded"),
        ("invalid_request", "invalid_prompt"),
    ],
)
def test_a_failed_response_tells_codex_whether_to_compact_retry_or_stop(code, expected):
    sent = ResponseWriter("model", {}, Toolbox()).error_events(YardError(code, "It failed", "Fix it"))
    [failed] = (json.loads(line[6:]) for line in sent.splitlines() if b'"type":"response.failed"' in line)
    assert failed["response"]["error"] == {"code": expected, "message": "It failed. Fix it."}


def test_a_pull_that_waits_repeats_its_status(tmp_path):
    # The kernel accepts the connection, and nothing ever answers it.
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}"
        galleries = json.dumps([{"name": "silent", "url": f"{url}/index.yaml"}])
        server = pinging_server(tmp_path, INTERVAL_S, GALLERIES=galleries, HF_ENDPOINT=url)
        try:
            with closing(ollama_client(server).pull("absent", stream=True)) as steps:
                assert [next(steps).status for _ in range(4)] == ["pulling manifest"] * 4
        finally:
            host.close()
            server.stop()


def after_a_load(server, path):
    """The stream of a request that had to wait for its model."""
    server.add_scripted(name := path.replace("/", ""), {"load_delay_s": 0.1})
    return post(server, path, name)


def test_a_chat_that_opened_early_names_its_role_first_and_once(proxied):
    deltas = [chunk["choices"][0]["delta"] for chunk in events(after_a_load(proxied, "/v1/chat/completions"))]
    assert deltas[:2] == [{"role": "assistant", "content": ""}, {}]
    assert sum("role" in delta for delta in deltas) == 1


def test_a_response_that_opened_early_is_created_first_and_once(proxied):
    kinds = [event["type"] for event in events(after_a_load(proxied, "/v1/responses"))]
    assert kinds[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    assert (kinds.count("response.created"), kinds[-1]) == (1, "response.completed")


def test_a_message_that_opened_early_starts_with_its_real_token_count(proxied):
    response = after_a_load(proxied, "/v1/messages")
    assert response.text.startswith(": ping\n\n")
    assert events(response)[0]["message"]["usage"]["input_tokens"] == 5


def test_ollamas_headers_do_not_wait_for_a_token_or_a_ping(tmp_path):
    server = pinging_server(tmp_path, 600)
    try:
        with stream(server, "/api/generate", "frozen") as response:
            assert response.status_code == 200
    finally:
        server.stop()


def play(chunks, send_delay_s=0):
    """The bodies that a stream sends. Its chunks and pings are numbered as they are made."""
    bodies, numbers = [], iter(range(10**6))

    def numbered(kind):
        return json.dumps([next(numbers), kind]).encode()

    async def send(message):
        await asyncio.sleep(send_delay_s)
        if message.get("body"):
            bodies.append(json.loads(message["body"]))

    async def run():
        context = SimpleNamespace(services=SimpleNamespace(settings=Settings()))
        response = await streaming.stream_response(
            context, chunks(numbered), "text/plain", None, ping=lambda: numbered("ping")
        )
        await response({}, None, send)
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())
    return bodies


def test_empty_chunks_do_not_put_a_ping_off(monkeypatch):
    monkeypatch.setattr(streaming, "PING_INTERVAL_S", INTERVAL_S)

    async def chunks(numbered):
        for _ in range(20):
            yield b""
            await asyncio.sleep(INTERVAL_S / 4)

    assert {kind for _, kind in play(chunks)} == {"ping"}


def test_a_slow_reader_gets_pings_and_chunks_in_the_order_they_were_made(monkeypatch):
    monkeypatch.setattr(streaming, "PING_INTERVAL_S", 0.002)

    async def chunks(numbered):
        for pause_ms in range(12):
            await asyncio.sleep(pause_ms / 1000)
            yield numbered("chunk")

    bodies = play(chunks, send_delay_s=0.003)
    assert [number for number, _ in bodies] == list(range(len(bodies)))
    assert {kind for _, kind in bodies} == {"chunk", "ping"}
    assert bodies[-1][1] == "chunk"
