"""Large bodies and long replies take other paths than small ones, and must read the same."""

import asyncio
import gc
import json
import weakref
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.stalls.__main__ import BACKEND
from benchmarks.stalls.lag import lag_counts
from gateway.api.common.generation import GenerationSpec, prepare
from gateway.api.http.body import MAX_JSON_ITEMS, MAX_JSON_VALUES, parse_json, validate
from gateway.api.http.context import HUGE_BODY_BYTES, LARGE_BODY_BYTES, RequestContext
from gateway.api.http.endpoint_app import EndpointApp
from gateway.api.http.guards import Guards
from gateway.api.http.long_json import BLOCK_BYTES, LongJson, json_array
from gateway.api.http.routing import Endpoint
from gateway.api.http.waiting_bodies import WaitingBodies
from gateway.api.openai.chat_request import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.errors import YardError
from gateway.event_loop import paced
from gateway.keys.keyring import Keyring
from gateway.metrics import MAX_UNUSED_MODELS, Metrics
from gateway.settings import Settings
from tests.support.dialects import events, job_in
from tests.support.server import HI, Server, wait_for

LONG = "a" * (LARGE_BODY_BYTES + 1)
ASKED = [{"role": "user", "content": LONG}]
NUMBERS = b'{"n": [%b' % (b"1," * (MAX_JSON_VALUES + 1))


@pytest.fixture(scope="module")
def bulk(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("bulk"), PYTHON_BACKENDS=BACKEND)
    server.add_model("bulk", backend="bulk", embeddings=True)
    yield server.start()
    server.stop()


def test_a_long_array_is_made_only_as_it_is_read():
    made = []
    array = json_array(range(1000), lambda number: made.append(number) or "\u2028" * 200, 7)

    async def read():
        return [(block, len(made)) async for block in LongJson.of({"a": [array, 1]}).blocks()]

    blocks = asyncio.run(read())
    assert json.loads(b"".join(block for block, _ in blocks)) == {"a": [["\u2028" * 200] * 1000, 1]}
    assert blocks[0][1] < 300
    assert all(block.isascii() and len(block) < 2 * BLOCK_BYTES for block, _ in blocks)


def test_paced_work_lets_other_tasks_run():
    async def work():
        other = asyncio.create_task(asyncio.sleep(0))
        async for _ in paced(range(10**7)):
            if other.done():
                return True
        return False

    assert asyncio.run(work())


def test_many_numbers_read_like_few():
    fields = parse_json(NUMBERS + rb'-2.5e1], "text": "cut \ud83d"}')
    assert (len(fields["n"]), fields["n"][-2:], fields["text"]) == (
        MAX_JSON_VALUES + 2,
        [1, -25],
        "cut \ufffd",
    )
    for rest, words in (
        (b"NaN]}", "not valid JSON"),
        (b"[" * 5000, "deeper than 200"),
        (b"1," * MAX_JSON_ITEMS, "4,194,304 items"),
    ):
        with pytest.raises(YardError, match=words):
            parse_json(NUMBERS + rest)


@pytest.mark.parametrize("bad", [-1, True, 2**31])
def test_a_bad_id_in_a_long_list_is_named(bad):
    with pytest.raises(YardError, match=r"prompt\[2000\]"):
        validate(CompletionRequest, {"prompt": [1] * 2000 + [bad]})


def test_a_large_request_waits_with_one_copy():
    data = json.dumps({"messages": ASKED}).encode()
    context = RequestContext(SimpleNamespace(settings=Settings()), None, "id", data)
    model = SimpleNamespace(abilities=())

    async def read():
        body = await context.parse(ChatRequest)
        return body, await prepare(
            context, lambda files: GenerationSpec(model, [body.translate(files, set())])
        )

    body, spec = asyncio.run(read())
    assert (context.body, body.messages) == (b"", [])
    assert spec.request(0).generate is spec.jobs[0]
    assert spec.jobs[0].chat.messages[0].parts[0].text == LONG


def test_a_refused_request_is_freed_without_a_garbage_collection():
    held = weakref.WeakSet()

    async def refuse(context):
        # As a request's state holds its error.
        held.add(error := YardError("queue_full", "The queue is full", ""))
        raise error

    endpoint = Endpoint("POST", ("/",), refuse, lambda error: {}, "public")
    services = SimpleNamespace(settings=Settings(), keys=Keyring(Settings()))
    app = EndpointApp(endpoint, services, Guards(Settings(), services.keys), WaitingBodies(1))

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.post("http://localhost/")).status_code

    gc.disable()
    try:
        assert (asyncio.run(post()), len(held)) == (429, 0)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": ASKED}),
        ("/v1/completions", {"prompt": ["b", LONG]}),
        ("/v1/responses", {"input": LONG}),
        ("/v1/messages", {"messages": HI, "system": LONG, "max_tokens": 9}),
        ("/api/generate", {"prompt": LONG, "stream": False}),
        ("/completion", {"prompt": LONG}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_prompt_reaches_the_worker(dialects, path, fields):
    assert LONG in dialects.http.post(path, json={"model": "echo", **fields}).raise_for_status().text


def test_the_blocks_and_calls_of_a_huge_body_are_joined_like_a_small_ones(dialects):
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}] * 400
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"é": [1.5, None, "\r\n"]}}
    turns = [
        *HI,
        *[{"role": "assistant", "content": blocks}] * 3,
        {"role": "assistant", "content": [call]},
        *HI,
    ]
    body = {"model": "echo", "messages": turns, "max_tokens": 9, "padding": "a" * HUGE_BODY_BYTES}
    echoed = dialects.http.post("/v1/messages", json=body).json()["content"][0]["text"]
    turn = job_in(echoed)["chat"]["messages"][1]
    assert (turn["reasoning"], turn["parts"]) == ("hm" * 1200, [{"text": "\n\n".join("a" * 1200)}])
    assert turn["tool_calls"][0]["arguments_json"] == json.dumps(call["input"], ensure_ascii=False)


def test_a_large_response_is_stored_without_the_configs_system_prompt(dialects):
    dialects.add_scripted("told", system_prompt="Be brief")
    first = dialects.http.post("/v1/responses", json={"model": "told", "input": LONG}).json()
    body = {"model": "echo", "input": "More", "previous_response_id": first["id"]}
    echoed = dialects.http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"]
    texts = [message["parts"][0]["text"] for message in job_in(echoed)["chat"]["messages"]]
    assert texts == [LONG, "Hello there", "More"]


def test_long_logprobs_are_whole_in_every_dialect(bulk):
    def post(path, **fields):
        return bulk.http.post(path, json={"model": "bulk", **fields}).raise_for_status()

    chat = {"messages": HI, "logprobs": True, "top_logprobs": 2}
    whole = post("/v1/chat/completions", **chat, max_tokens=99).json()["choices"][0]["logprobs"]["content"]
    assert (len(whole), [each["token"] for each in whole[-1]["top_logprobs"]]) == (99, [" w0", " w1"])
    chunks = events(post("/v1/chat/completions", **chat, max_tokens=99, stream=True))
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [entry for each in streamed if each for entry in each["content"]] == whole

    lines = post("/api/chat", **chat, options={"num_predict": 99}).text.splitlines()
    assert [entry for line in lines for entry in json.loads(line).get("logprobs", ())] == whole

    response = events(post("/v1/responses", input="Hi", top_logprobs=2, max_output_tokens=99, stream=True))
    [item] = response[-1]["response"]["output"]
    assert item["content"][0]["logprobs"] == whole
    assert bulk.get(f"/v1/responses/{response[-1]['response']['id']}")["output"] == [item]
    post("/v1/responses", input=[{"id": item["id"]}], max_output_tokens=1)

    chunks = events(post("/v1/completions", prompt="a", logprobs=2, max_tokens=99, stream=True))
    offsets = [at for chunk in chunks[:-1] for at in chunk["choices"][0]["logprobs"]["text_offset"]]
    assert offsets == list(range(0, 5 * 99, 5))
    chunks = events(post("/completion", prompt="a", n_probs=2, n_predict=99, stream=True))
    assert sum(len(chunk.get("completion_probabilities", ())) for chunk in chunks) == 99


def test_many_vectors_and_tokens_are_whole(bulk):
    reply = bulk.openai.embeddings.create(model="bulk", input=["a"] * 20)
    assert [(each.index, len(each.embedding)) for each in reply.data] == [
        (index, 4096) for index in range(20)
    ]
    vectors = bulk.http.post("/api/embed", json={"model": "bulk", "input": ["a"] * 20}).json()["embeddings"]
    assert vectors == [each.embedding for each in reply.data]
    tokens = bulk.http.post("/v1/tokenize", json={"model": "bulk", "content": "word" * 3000}).json()["tokens"]
    assert tokens == list(range(3000))


def test_the_loops_lag_is_measured(dialects):
    wait_for(
        lambda: {clock for (clock, _), count in lag_counts(dialects.http).items() if count} == {"wall", "cpu"}
    )


def test_in_a_large_folder_only_the_models_in_use_have_series():
    text = Metrics().render([f"m{number}" for number in range(MAX_UNUSED_MODELS + 1)], [], {"m7": 0})
    assert (b'llamayard_loads_total{model="m7"} 0' in text, b'"m8"' in text) == (True, False)
