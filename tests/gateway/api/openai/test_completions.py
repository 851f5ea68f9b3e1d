"""Completions, edits and model listings on scripted workers."""

import json

import openai
import pytest

from gateway.api.common.fields import MAX_PROMPTS
from tests.support.dialects import RECEIPT_KEYS, SCRIPTS, anthropic_client, events, job_in, refusal
from tests.support.server import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(server, model, path="/v1/completions", **fields):
    return server.http.post(path, json={"model": model, "prompt": "Hi", **fields})


def test_whole_reply(dialects):
    reply = complete(dialects, "hello").json()
    openai.types.Completion.model_validate(reply)
    assert reply["choices"] == [
        {"index": 0, "text": "Hello there", "logprobs": None, "finish_reason": "stop"}
    ]
    assert reply["llamayard"].keys() >= RECEIPT_KEYS


def test_stream_holds_back_a_stop_string(dialects):
    chunks = events(complete(dialects, "counting", stream=True, stop="wo three"))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "one t"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert chunks[-1]["llamayard"].keys() >= RECEIPT_KEYS


@pytest.mark.parametrize(
    ("prompt", "inputs"),
    [
        ("a", [{"text": "a"}]),
        (["a", "b"], [{"text": "a"}, {"text": "b"}]),
        ([1, 2], [{"tokens": [1, 2]}]),
        ([[1, 2], [3]], [{"tokens": [1, 2]}, {"tokens": [3]}]),
    ],
)
def test_every_form_of_prompt(dialects, prompt, inputs):
    choices = dialects.openai.completions.create(model="echo", prompt=prompt).choices
    assert [job_in(choice.text)["completion"]["prompt"] for choice in choices] == inputs


@pytest.mark.parametrize("stream", [False, True])
def test_list_longer_than_the_slots_keeps_its_order(dialects, stream):
    prompts = [str(number) for number in range(20)]
    usage = {"include_usage": True}
    response = complete(dialects, "echo", prompt=prompts, n=2, stream=stream, stream_options=usage)
    replies = events(response) if stream else [response.json()]
    texts, ended = [""] * 40, []
    for choice in (choice for reply in replies for choice in reply["choices"]):
        texts[choice["index"]] += choice["text"]
        ended += [choice["index"]] if choice["finish_reason"] else []
    assert [job_in(text)["completion"]["prompt"]["text"] for text in texts] == sorted(prompts * 2, key=int)
    assert sorted(ended) == list(range(40))
    assert (replies[-1]["usage"]["prompt_tokens"], replies[-1]["usage"]["completion_tokens"]) == (100, 40)


def test_crash_ends_a_whole_list(dialects, dying):
    assert refusal(complete(dialects, dying, prompt=["a"] * 20), 502)["code"] == "worker_crashed"
    wait_for(lambda: not dialects.get("/admin/requests"))


def test_client_that_leaves_cancels_a_whole_list(dialects):
    dialects.add_scripted("endless", {"repeat": 10_000, "delay_s": 0.05})
    with dialects.openai.completions.create(model="endless", prompt=["a", "b", "c"], stream=True) as chunks:
        next(chunks)
        assert len(dialects.get("/admin/requests")) == 3
    wait_for(lambda: not dialects.get("/admin/requests"))


def test_suffix_echo_and_logprobs_reach_the_worker(dialects):
    job = job_in(complete(dialects, "echo", suffix="end", echo=True, logprobs=0).json()["choices"][0]["text"])
    assert job["completion"] == {"prompt": {"text": "Hi"}, "suffix": "end", "echo": True}
    assert job["top_logprobs"] == 0


def test_best_of_is_listed_when_it_would_matter(dialects):
    assert complete(dialects, "hello", best_of=1).json()["llamayard"]["ignored"] == []
    assert complete(dialects, "hello", best_of=3).json()["llamayard"]["ignored"] == ["best_of"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt[0]"),
        ({"prompt": [[-1]]}, "prompt[0][0]"),
        ({"prompt": [[2**31]]}, "prompt[0][0]"),
        ({"prompt": ["a"] * (MAX_PROMPTS + 1)}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 3}, "n"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
    ],
)
def test_bad_field_is_named(dialects, fields, param):
    assert refusal(complete(dialects, "hello", **fields))["param"] == param


def test_localai_paths(dialects):
    assert complete(dialects, "hello", "/completions").json()["model"] == "hello"
    assert complete(dialects, None, "/v1/engines/counting/completions").json()["model"] == "counting"


def test_edit(dialects):
    reply = dialects.http.post(
        "/v1/edits", json={"model": "echo", "instruction": "Fix", "input": "teh"}
    ).json()
    assert reply["object"] == "edit"
    assert job_in(reply["choices"][0]["text"])["completion"] == {
        "prompt": {"text": "teh"},
        "instruction": "Fix",
    }


def test_models_are_listed_for_both_clients(dialects):
    assert {model.id for model in dialects.openai.models.list()} >= SCRIPTS.keys()
    assert {model.display_name for model in anthropic_client(dialects).models.list()} >= SCRIPTS.keys()
    assert dialects.openai.models.retrieve("hello").object == "model"
    with pytest.raises(openai.NotFoundError):
        dialects.openai.models.retrieve("absent")


def test_models_filter(dialects):
    assert [model["id"] for model in dialects.get("/v1/models?filter=^hel")["data"]] == ["hello"]
    assert refusal(dialects.http.get("/v1/models?filter=("))["param"] == "filter"


def test_a_list_streams_before_its_last_prompt_has_a_slot_and_can_be_cancelled(dialects):
    dialects.add_scripted("one-slot", {"repeat": 10, "delay_s": 0.02}, parallel=1)
    body = {"model": "one-slot", "prompt": ["a"] * 200, "stream": True}
    with dialects.http.stream("POST", "/v1/completions", json=body) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(chunk for chunk in chunks if chunk["choices"][0]["index"] == 1)
        wait_for(
            lambda: dialects.http.delete(f"/admin/requests/{response.headers['x-request-id']}").is_success
        )
        assert list(chunks)[-1]["error"]["code"] == "request_cancelled"
    assert not dialects.get("/admin/requests")
