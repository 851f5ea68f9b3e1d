"""What is sent to vLLM and to an unknown server, and how their replies are read."""

import base64
import io
import json

import pytest
from PIL import Image

from backends.external.http import bodies, engines
from backends.protocol import worker_pb2 as pb
from tests.support.dialects import COLOUR, PAINT, WASH, refusal
from tests.support.openai_server import CONTEXT, chunk, stream, totals, whole
from tests.support.server import HI, wait_for

EXTRAS = {"top_k": 5, "repeat_penalty": 1.1, "mirostat": 2, "typical_p": 1, "reasoning_budget": 9}
TOO_LONG = whole(
    400, {"error": {"message": "This model's maximum context length is 100 tokens.", "code": 400}}
)


def sent(upstream, index=-1):
    return upstream.requests[index]["body"]


def ignored(response):
    assert response.status_code == 200, response.text
    return set(response.json()["llamayard"]["ignored"])


def test_llama_engines_take_every_sampler_that_a_request_can_name():
    assert {*engines.LLAMA_SERVER.sampling, *bodies._ASKED_AS} == set(pb.Sampling.DESCRIPTOR.fields_by_name)


def test_vllm_gets_its_own_names_and_the_rest_is_reported(front, upstream):
    fields = {"temperature": 0.1, "logit_bias": {"5": -100}, "stop": ["x"], "grammar": 'root ::= "a"'}
    reply = front.chat(
        "vllm", **EXTRAS, **fields, seed=-1, chat_template_kwargs={"enable_thinking": True, "a": 1}
    )
    assert ignored(reply) == {"mirostat"}
    body = sent(upstream)
    del body["cache_salt"]
    assert body == {
        "model": "m",
        "messages": HI,
        "n": 1,
        "stream": True,
        "temperature": 0.1,
        "top_k": 5,
        "repetition_penalty": 1.1,
        "logit_bias": {"5": -100},
        "stop": ["x"],
        "thinking_token_budget": 9,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "structured_outputs": {"grammar": 'root ::= "a"'},
        "chat_template_kwargs": {"enable_thinking": True, "a": 1},
    }


def test_an_unknown_server_gets_only_openais_fields(front, upstream):
    reply = front.chat("other", **EXTRAS, json_schema=COLOUR, logprobs=True, n=2, seed=4)
    assert ignored(reply) == {"top_k", "repeat_penalty", "mirostat", "reasoning_budget", "logprobs"}
    assert sent(upstream).keys() == {
        *(
            "model",
            "messages",
            "stream",
            "stream_options",
            "seed",
            "response_format",
            "logprobs",
            "top_logprobs",
        )
    }
    assert sent(upstream)["response_format"]["json_schema"]["schema"] == COLOUR
    assert [request["body"]["seed"] for request in upstream.requests] == [4, 5]
    assert [choice["message"]["content"] for choice in reply.json()["choices"]] == ["Hello", "Hello"]
    assert reply.json()["usage"]["total_tokens"] == 7 + 2


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/chat/completions", {"messages": HI, "grammar": 'root ::= "a"'}, "grammar"),
        ("/v1/chat/completions", {"messages": HI, "lora": [{"id": 0}]}, "lora"),
        ("/v1/completions", {"prompt": "a", "json_schema": COLOUR}, "json_schema"),
        ("/v1/edits", {"instruction": "a"}, "instruction"),
        ("/v1/tokenize", {"content": "a"}, "model"),
    ],
)
def test_what_would_change_the_answer_is_refused(front, upstream, path, fields, param):
    error = refusal(front.http.post(path, json={"model": "other", **fields}))
    assert (error["code"], error["param"], upstream.requests) == ("unsupported_operation", param, [])


def test_each_caller_has_a_salt_of_its_own_and_its_key_stays_here(front, upstream):
    for key in ("first-caller", "second-caller", "first-caller"):
        headers = {"authorization": f"Bearer {key}", "x-api-key": key, "cookie": key}
        front.http.post("/v1/chat/completions", json={"model": "vllm", "messages": HI}, headers=headers)
    first, second, third = (request["body"]["cache_salt"] for request in upstream.requests)
    assert first == third != second
    assert "-caller" not in json.dumps(upstream.requests)


def test_a_conversation_keeps_its_pictures_thoughts_and_calls(front, upstream):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": "{}"}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}],
        },
        {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "c1"},
    ]
    choice = {"type": "function", "function": {"name": "paint"}}
    reply = front.chat("vllm", messages, tools=[PAINT, WASH], tool_choice=choice)
    assert sent(upstream)["messages"] == messages
    assert [tool["function"]["parameters"] for tool in sent(upstream)["tools"]] == [COLOUR]
    assert sent(upstream)["tool_choice"] == "required"
    assert ignored(reply) == {"tool_choice"}


def test_thoughts_and_calls_that_share_an_index_become_anthropics_blocks(front, upstream):
    def call(arguments, **first):
        function = {"arguments": arguments, "name": "paint" if first else None}
        return chunk(tool_calls=[{"index": 0, "function": function, **first}])

    calls = call('{"colour":', id="a"), call('"red"}'), call('{"colour":"blue"}', id="b")
    end = totals(9, 4, prompt_tokens_details={"cached_tokens": 6})
    upstream.play(stream(b": ping\n\n", chunk(reasoning="Hm"), *calls, chunk("stop"), end))
    reply = front.http.post("/v1/messages", json={"model": "other", "messages": HI, "max_tokens": 9}).json()
    assert [block.get("thinking") or (block["id"], block["input"]) for block in reply["content"]] == [
        *("Hm", ("a", {"colour": "red"}), ("b", {"colour": "blue"}))
    ]
    assert reply["stop_reason"] == "tool_use"
    assert (reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]) == (3, 6)


def test_a_limit_beyond_vllms_context_is_lowered_and_a_completion_has_none(front, upstream):
    upstream.play(TOO_LONG)
    assert front.chat("vllm", max_tokens=32000).status_code == 200
    assert (sent(upstream, 0)["max_tokens"], "max_tokens" in sent(upstream, 1)) == (32000, False)
    upstream.play(TOO_LONG, TOO_LONG)
    assert refusal(front.chat("vllm", max_tokens=5))["code"] == "context_length_exceeded"
    upstream.play(whole(200, {"tokens": [1, 2, 3]}))
    front.http.post("/v1/completions", json={"model": "vllm", "prompt": "a b c"}).raise_for_status()
    assert (upstream.requests[0]["path"], sent(upstream)["max_tokens"]) == ("/vllm/tokenize", CONTEXT - 3)


@pytest.mark.parametrize(
    ("model", "n", "pieces", "used"),
    [
        ("vllm", 2, [chunk(content="a", usage=(11, 3)), chunk(index=1, content="z", usage=(11, 4))], (11, 7)),
        ("other", 1, [chunk(content="a"), chunk(content="z")], (4, 2)),
    ],
)
def test_a_cancel_closes_the_stream_and_counts_what_was_used(front, upstream, model, n, pieces, used):
    def usage():
        rows = [row for row in front.get("/admin/usage") if row["model"] == model]
        return [sum(row[name] for row in rows) for name in ("prompt_tokens", "completion_tokens")]

    before = usage()
    upstream.play(stream(*pieces, (each for _ in range(600) for each in (b": ping\n\n", 0.1))))
    body = {"model": model, "messages": HI, "stream": True, "n": n}
    with front.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert any('z"' in line for line in response.iter_lines())
    wait_for(lambda: upstream.open_count == 0, 30)
    wait_for(lambda: usage() == [before[0] + used[0], before[1] + used[1]], 10)


def test_counts_that_the_server_leaves_out_are_reported_as_such(front, upstream):
    upstream.play(stream(chunk(content="a"), chunk("stop")))
    assert ignored(front.chat("other")) == {"usage"}


def test_vectors_are_ordered_and_shortened_and_scores_are_ordered(front, upstream):
    data = [{"index": 1, "embedding": [0, 2, 9]}, {"index": 0, "embedding": [3, 0, 9]}]
    results = [{"index": 1, "relevance_score": 0.75}, {"index": 0, "relevance_score": 0.5}]
    usage = {"usage": {"total_tokens": 6}}
    upstream.play(whole(200, {"data": data, **usage}), whole(200, {"results": results, **usage}))
    reply = front.http.post(
        "/v1/embeddings", json={"model": "vllm", "input": ["a", "b"], "dimensions": 2}
    ).json()
    assert [each["embedding"] for each in reply["data"]] == [[1, 0], [0, 1]]
    assert reply["usage"]["prompt_tokens"] == 6
    reply = front.http.post(
        "/v1/rerank", json={"model": "vllm", "query": "q", "documents": ["a", "b"]}
    ).json()
    assert [(each["index"], each["relevance_score"]) for each in reply["results"]] == [(1, 0.75), (0, 0.5)]


def test_embeddings_that_fail_midway_count_more_than_their_first_batch(front, upstream):
    data = [{"index": index, "embedding": [1]} for index in range(32)]
    upstream.play(whole(200, {"data": data, "usage": {"total_tokens": 32}}), whole(500, {}))
    body = {"model": "other", "input": ["a"] * 32 + ["word" * 100]}
    assert front.http.post("/v1/embeddings", json=body).status_code == 502
    assert front.get("/admin/requests/recent")[0]["prompt_tokens"] == 132
