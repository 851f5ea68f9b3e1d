"""Model folders, served by real workers."""

import pytest

from tests.support.server import HI, Server, wait_for
from tests.support.tiny_models import write_tiny_model

ALPACA = "Below is an instruction. Write a response.\n\n### Instruction:\n{{.Input}}\n\n### Response:\n"
CONFIG_OF_2023 = """\
name: gpt-3.5-turbo
backend: llama
context_size: 4096
nbatch: 4096
gpu_layers: 70
f16: true
low_vram: true
parameters:
  model: smollm2.gguf
  rope_freq_scale: 0.5
  temperature: 0.2
template:
  chat: chat
  completion: completion
"""
FOUNDING = {"context_size": 4096, "nbatch": 4096, "gpu_layers": 70}
FOUNDING_PARAMETERS = {"n_keep": 20, "rope_freq_base": 10000, "rope_freq_scale": 0.5}


def apples(count):
    return [{"role": "user", "content": " apple" * count}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (server := Server(tmp_path_factory.mktemp("configs")).start())
    server.stop()


def test_a_2023_folder_answers_a_long_chat(server, smollm2):
    (server.models / "smollm2.gguf").symlink_to(smollm2)
    for name, text in (("chat.tmpl", ALPACA), ("completion.tmpl", ALPACA), ("gpt.yaml", CONFIG_OF_2023)):
        (server.models / name).write_bytes(text.replace("\n", "\r\n").encode())
    sentence = "The orchard lies on the hill and its trees bear fruit. "
    roles = ("system", "user", "assistant", "user", "user")
    messages = [{"role": role, "content": sentence * 24} for role in roles]
    reply = server.openai.chat.completions.create(
        model="gpt-3.5-turbo", messages=messages, max_tokens=4, seed=1
    )
    assert 1400 < reply.usage.prompt_tokens < 1700
    assert reply.choices[0].message.content.strip()
    wrapped = server.http.post(
        "/v1/completions", json={"model": "gpt-3.5-turbo", "prompt": "Hi", "max_tokens": 1}
    )
    assert wrapped.json()["usage"]["prompt_tokens"] > 15
    warnings = " ".join(server.get("/admin/models/gpt-3.5-turbo")["warnings"])
    assert all(word in warnings for word in ("parameters.batch", "f16", "low_vram"))


@pytest.mark.parametrize("batch", [1, 7, 512, 4096, 100_000])
def test_the_founding_config_answers_every_prompt_that_fits(server, tiny, batch):
    name = f"founding-{batch}"
    server.add_model(name, tiny, **FOUNDING, parameters=FOUNDING_PARAMETERS | {"batch": batch})

    def complete(word, count):
        body = {"model": name, "prompt": " ".join([word] * count), "max_tokens": 1}
        return server.http.post("/v1/completions", json=body)

    # Each has a word of its own, so that none is read from the cache. The vocabulary adds BOS.
    for word, count in (("red", 512), ("blue", 1500), ("apple", 4094)):
        assert complete(word, count).raise_for_status().json()["usage"]["prompt_tokens"] == count + 1
    error = complete("the", 4200).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"].replace(",", "") for number in ("4201", "4096"))
    assert server.get("/admin/crashes") == []
    server.http.post("/backend/shutdown", json={"model": name}).raise_for_status()


def test_an_edit_applies_at_the_next_request(server, tiny):
    server.add_model("edited", tiny, context_size=256)
    assert server.chat("edited", apples(300), max_tokens=4).status_code == 400
    (old,) = server.workers("edited")
    server.add_model("edited", tiny, context_size=512)
    assert server.chat("edited", apples(300), max_tokens=4).status_code == 200
    wait_for(lambda: old["pid"] not in [worker["pid"] for worker in server.workers("edited")])
    assert [worker["context_size"] for worker in server.workers("edited")] == [512]


def test_a_request_under_way_finishes_on_the_old_worker(server):
    server.add_scripted("played", {"tokens": ["old"], "repeat": 40, "delay_s": 0.05})
    stream = server.openai.chat.completions.create(model="played", messages=HI, stream=True)
    chunks = [next(stream)]
    server.add_scripted("played", {"tokens": ["new"]})
    assert server.chat("played").json()["choices"][0]["message"]["content"] == "new"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in [*chunks, *stream]) == "old" * 40


def test_a_bare_file_is_served_beside_a_broken_config(server):
    write_tiny_model(server.models / "bare.gguf", context_size=1024)
    (server.models / "broken.yaml").write_text("name: broken\nparameters:\n\tmodel: x\n")
    assert "broken.yaml, line 3" in server.chat("broken").json()["error"]["message"]
    assert server.chat("bare", max_tokens=1).status_code == 200
    assert [worker["context_size"] for worker in server.workers("bare.gguf")] == [1024]
    assert "bare.gguf" in [model.id for model in server.openai.models.list()]
