"""/api/chat and /api/generate on scripted workers."""

import json
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from tests.support.dialects import COLOUR, PAINT, PICTURE, RECEIPT_KEYS, job_in, lines, ollama_client
from tests.support.server import HI, wait_for

both_modes = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def client(dialects):
    return ollama_client(dialects)


def chunks(client, model, stream, **fields):
    reply = client.chat(model, HI, stream=stream, **fields)
    return list(reply) if stream else [reply]


def chat(server, model, **fields):
    return server.http.post("/api/chat", json={"model": model, "messages": HI, "stream": False, **fields})


def asked(server, **fields):
    return job_in(chat(server, "echo", **fields).raise_for_status().json()["message"]["content"])


def test_chat_streams_by_default(dialects):
    *pieces, last = lines(
        dialects.http.post("/api/chat", content=json.dumps({"model": "hello", "messages": HI}))
    )
    assert "".join(piece["message"]["content"] for piece in pieces) == "Hello there"
    assert not any(piece["done"] for piece in pieces)
    assert last["message"] == {"role": "assistant", "content": ""}
    assert (last["done"], last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == (
        True,
        "stop",
        5,
        2,
    )
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert all(isinstance(part, int) for part in parts)
    assert 0 < sum(parts) <= last["total_duration"]
    assert datetime.fromisoformat(last["created_at"]).tzinfo
    assert last["llamayard"].keys() >= RECEIPT_KEYS


@both_modes
def test_generate(client, stream):
    reply = client.generate("counting", "Hi", stream=stream, options={"num_predict": 2})
    pieces = list(reply) if stream else [reply]
    assert ("".join(piece.response for piece in pieces), pieces[-1].done_reason) == ("one two", "length")


@both_modes
def test_unicode_line_breaks_do_not_split_a_chunk(client, stream):
    assert "".join(chunk.message.content for chunk in chunks(client, "bytes", stream)) == "🦙é\u2028漢\x85"


@both_modes
def test_thinking(client, stream):
    said = [chunk.message for chunk in chunks(client, "thinker", stream, think=True)]
    assert "".join(message.thinking or "" for message in said) == "Let me see"
    assert "".join(message.content for message in said) == "Four"


@both_modes
def test_calls_arrive_whole_with_object_arguments(client, stream):
    reply = chunks(client, "caller", stream, tools=[PAINT])
    calls = [call.function for chunk in reply for call in chunk.message.tool_calls or ()]
    assert [(call.name, call.arguments["colour"]) for call in calls] == [("paint", "red"), ("paint", "blue")]
    assert reply[-1].done_reason == "stop"


def test_call_that_is_cut_short_is_no_call(client):
    reply = client.chat("caller", HI, tools=[PAINT], options={"num_predict": 4})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_crash_in_a_stream_raises_in_the_client(client, dying):
    with pytest.raises(ollama.ResponseError, match=dying):
        chunks(client, dying, stream=True)


@pytest.mark.parametrize("name", ["hello:latest", "HELLO", "registry.ollama.ai/library/Hello:latest"])
def test_names_match_as_in_ollama_and_are_echoed(client, name):
    reply = client.chat(name, HI)
    assert (reply.model, reply.message.content) == (name, "Hello there")


def test_options_reach_the_worker(dialects):
    options = {"temperature": 0, "top_k": 7.0, "num_predict": 9, "seed": 3, "stop": ["§§"], "min_p": None}
    sampling = asked(dialects, options=options, format="json")["sampling"]
    assert sampling == {"temperature": 0, "top_k": 7, "max_tokens": 9, "seed": "3", "stop": ["§§"]}


def test_zero_values_of_the_go_client_mean_unset(dialects):
    assert asked(dialects, format="", options=None, keep_alive="", tools=None, think=None) == asked(dialects)


@pytest.mark.parametrize(("wanted", "schema"), [("json", {"type": "object"}), (COLOUR, COLOUR)])
def test_format(dialects, wanted, schema):
    assert json.loads(asked(dialects, format=wanted)["constraint"]["json_schema"]) == schema


def test_old_turns_are_dropped_unless_request_or_config_says_otherwise(dialects):
    dialects.add_scripted("strict", {"echo": True}, overflow="error")
    assert (asked(dialects)["trim"], asked(dialects, truncate=False)["trim"]) == (True, False)
    assert job_in(chat(dialects, "strict").json()["message"]["content"])["trim"] is False


def test_conversation_reaches_the_worker(dialects):
    messages = [
        {"role": "User", "content": "Look", "images": [PICTURE]},
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "paint", "arguments": {"colour": "red"}}}],
        },
        {"role": "tool", "content": "ok", "tool_name": "paint"},
    ]
    user, assistant, tool = asked(dialects, messages=messages)["chat"]["messages"]
    assert user == {"role": "user", "parts": [{"image": PICTURE}, {"text": "Look"}]}
    assert assistant["tool_calls"] == [{"name": "paint", "arguments_json": '{"colour": "red"}'}]
    assert tool == {"role": "tool", "name": "paint", "parts": [{"text": "ok"}]}


def test_generate_uses_the_chat_template_unless_raw(client):
    templated = job_in(client.generate("echo", "Hi", system="Be brief").response)
    assert [message["role"] for message in templated["chat"]["messages"]] == ["system", "user"]
    raw = job_in(client.generate("echo", "Hi", raw=True).response)
    assert raw["completion"] == {"prompt": {"text": "Hi"}, "raw": True}


def test_options_without_effect_are_listed(dialects):
    receipt = chat(dialects, "hello", options={"tfs_z": 1, "num_gpu": 3, "num_thread": 1}).json()["llamayard"]
    assert set(receipt["ignored"]) == {"options.tfs_z", "options.num_gpu"}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat", {"messages": HI}, 400, "model is required"),
        ("chat", {"model": "absent", "messages": HI}, 404, "model 'absent' not found"),
        ("chat", {"model": "hello", "messages": HI, "format": "yaml"}, 400, "format"),
        ("chat", {"model": "hello", "messages": HI, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"model": "hello", "messages": HI, "options": {"top_p": "x"}}, 400, "options.top_p"),
        ("generate", {"model": "hello", "prompt": "Hi", "raw": True, "system": "x"}, 400, "system"),
        ("generate", {"model": "hello", "prompt": "Hi", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"model": "hello", "prompt": "Hi", "images": ["*"]}, 400, "images[0]"),
        ("generate", {"model": "absent", "keep_alive": 0}, 404, "not found"),
        ("show", {"name": "absent"}, 404, "not found"),
        ("tags", {}, 405, "GET"),
    ],
)
def test_error_is_a_string_with_a_real_status(dialects, path, body, status, words):
    response = dialects.http.post(f"/api/{path}", json=body)
    assert response.status_code == status
    assert words in response.json()["error"]


def time_left(client, name):
    expiries = [model.expires_at for model in client.ps().models if model.model == f"{name}:latest"]
    return expiries[0] - datetime.now(UTC) if expiries else None


def test_empty_request_loads_and_unloads(dialects, client):
    dialects.add_scripted("kept")
    assert client.generate("kept", keep_alive="1h30m").done_reason == "load"
    assert timedelta(minutes=85) < time_left(client, "kept") <= timedelta(minutes=90)
    assert client.chat("kept", keep_alive=-1).done_reason == "load"
    assert time_left(client, "kept") > timedelta(days=200 * 365)
    assert client.generate("kept", keep_alive="0s").done_reason == "unload"
    assert time_left(client, "kept") is None


def test_load_and_unload_have_whole_receipts(dialects):
    dialects.add_scripted("counted", {"load_delay_s": 0.1})
    loaded, unloaded = (
        dialects.http.post("/api/generate", json={"model": "counted", "keep_alive": kept, "mood": 1})
        for kept in ("1m", 0)
    )
    for response in (loaded, unloaded):
        receipt = response.json()["llamayard"]
        assert receipt.keys() >= RECEIPT_KEYS
        assert (receipt["request_id"], receipt["ignored"]) == (response.headers["x-request-id"], ["mood"])
    assert loaded.json()["llamayard"]["load_ms"] >= 100
    assert [response.json()["llamayard"]["device"] for response in (loaded, unloaded)] == ["CPU", None]


def test_think_is_listed_where_no_template_could_read_it(dialects):
    body = {"model": "hello", "prompt": "a", "raw": True, "think": False, "stream": False}
    assert dialects.http.post("/api/generate", json=body).json()["llamayard"]["ignored"] == ["think"]


def test_keep_alive_zero_unloads_after_the_reply(dialects, client):
    dialects.add_scripted("brief")
    assert client.chat("brief", HI, keep_alive=0).message.content == "Hello there"
    wait_for(lambda: not dialects.workers("brief"))


def test_busy_model_is_not_shown_as_kept_for_ever(dialects, client):
    dialects.add_scripted("busy", {"repeat": 10_000, "delay_s": 0.05})
    stream = client.chat("busy", HI, stream=True, keep_alive="10m")
    next(stream)
    assert timedelta(minutes=9) < time_left(client, "busy") <= timedelta(minutes=10)
    stream.close()
