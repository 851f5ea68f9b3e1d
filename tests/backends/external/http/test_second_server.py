"""One llamayard in front of another, with real models and the official clients."""

import pytest

from tests.support import weights
from tests.support.dialects import FRANCE, PAINT, Paint, anthropic_client, events, ollama_client, refusal
from tests.support.server import HI, Server, wait_for

GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("behind"), API_KEY="inner-key")
    weights.install(server, "smollm2")
    weights.install(server, "minilm")
    server.start().http.headers["authorization"] = "Bearer inner-key"
    yield server
    server.stop()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, behind):
    settings = {"EXTERNAL_HTTP_BACKENDS": f"vllm:{behind.url}/v1", "EXTERNAL_HTTP_KEYS": "vllm:inner-key"}
    server = Server(tmp_path_factory.mktemp("gateway"), **settings)
    server.add_model("big", backend="vllm", parameters={"model": "smollm2", "temperature": 0})
    server.add_model("minilm", backend="vllm", embeddings=True)
    yield server.start()
    server.stop()


def test_every_dialect_gives_the_reply_of_the_server_behind(gateway, behind):
    direct = behind.chat("smollm2", FRANCE, **GREEDY).json()
    text, prompt_tokens = direct["choices"][0]["message"]["content"], direct["usage"]["prompt_tokens"]
    reply = gateway.chat("big", FRANCE, max_tokens=8).json()
    assert reply["choices"] == direct["choices"]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("big", direct["usage"]["total_tokens"])
    receipt = reply["llamayard"]
    assert (receipt["device"], receipt["ignored"]) == ("external", []) and receipt["cached_tokens"] > 0
    assert ollama_client(gateway).chat("big", FRANCE, options={"num_predict": 8}).message.content == text
    assert gateway.openai.responses.create(
        model="big", input=FRANCE, max_output_tokens=16
    ).output_text.startswith(text)
    messages = anthropic_client(gateway).messages
    with messages.stream(model="big", messages=FRANCE, max_tokens=8, stop_sequences=["Paris"]) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_sequence) == (text.partition("Paris")[0], "Paris")
    assert messages.count_tokens(model="big", messages=FRANCE).input_tokens == prompt_tokens
    assert gateway.workers("big")[0]["context_size"] == behind.workers("smollm2")[0]["context_size"]


def test_schemas_and_tools_are_enforced(gateway):
    chat = gateway.openai.chat.completions
    assert isinstance(
        chat.parse(model="big", messages=HI, response_format=Paint).choices[0].message.parsed, Paint
    )
    tools = {"tools": [PAINT], "tool_choice": {"type": "function", "function": {"name": "paint"}}}
    with chat.stream(model="big", messages=HI, max_tokens=60, **tools) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls"
    Paint.model_validate_json(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 2}),
        ("/v1/completions", {"prompt": "1, 2, 3,", "logprobs": 2, "echo": True}),
    ],
)
def test_choices_and_log_probabilities_arrive_whole(gateway, behind, path, fields):
    def tokens(server, model):
        reply = server.http.post(
            path, json={"model": model, **fields, "temperature": 0, "max_tokens": 2, "n": 2}
        ).json()
        found = [choice["logprobs"] for choice in reply["choices"]]
        entries = [each.get("content") or each["top_logprobs"][1:] for each in found]
        return reply["usage"]["total_tokens"], [
            [(each["token"], len(each["top_logprobs"])) if "token" in each else len(each) for each in choice]
            for choice in entries
        ]

    assert tokens(gateway, "big") == tokens(behind, "smollm2")


def test_embeddings_and_tokens_are_those_of_the_server_behind(gateway, behind):
    body = {"model": "minilm", "input": [f"cat {number}" for number in range(33)]}
    ours, theirs = (server.http.post("/v1/embeddings", json=body).json() for server in (gateway, behind))
    assert ours["usage"] == theirs["usage"]
    assert ours["data"][32]["embedding"] == pytest.approx(theirs["data"][32]["embedding"], abs=0.01)
    tokens = gateway.http.post("/v1/tokenize", json={"model": "big", "content": " apple" * 3}).json()[
        "tokens"
    ]
    assert len(tokens) == 3
    assert (
        gateway.http.post("/v1/detokenize", json={"model": "big", "tokens": tokens}).json()["content"]
        == " apple" * 3
    )


def test_its_refusals_keep_their_names(gateway):
    long = [{"role": "user", "content": " apple" * 9000}]
    assert refusal(gateway.chat("big", long, stream=True))["code"] == "context_length_exceeded"
    response = gateway.http.post("/v1/embeddings", json={"model": "big", "input": "a"})
    assert refusal(response)["code"] == "unsupported_operation"


def test_running_usage_is_only_sent_when_asked_for(behind):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(behind.chat("smollm2", stream=True, stream_options=options, **GREEDY))
    counts = [
        (each["usage"]["prompt_tokens"], each["usage"]["completion_tokens"])
        for each in chunks
        if each["usage"]
    ]
    assert counts == sorted(counts) and len(counts) > 2 and (counts[0], counts[-1]) == ((31, 0), (31, 8))
    chunks = events(behind.chat("smollm2", stream=True, stream_options={"include_usage": True}, **GREEDY))
    assert not any(each["usage"] for each in chunks[:-1])


def test_a_named_keys_cancelled_request_stops_and_counts(gateway, behind):
    """It comes last, since the gateway then needs a key."""
    key = gateway.cli("keys", "add", "ann").stdout.strip()
    gateway.http.headers["authorization"] = f"Bearer {key}"
    body = {"model": "big", "messages": HI, "stream": True, "ignore_eos": True, "max_tokens": 4000}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(line for number, line in enumerate(response.iter_lines()) if number == 10)
    wait_for(lambda: not behind.get("/admin/requests"), 30)
    (row,) = wait_for(lambda: [row for row in gateway.get("/me/usage") if row["requests"]])
    assert (row["key"], row["prompt_tokens"]) == ("ann", 31) and 5 <= row["completion_tokens"] < 4000
