"""LocalAI's 2023 backend names, each on the architecture that it stood for."""

import gguf
import llama_cpp
import pytest

from tests.support import weights
from tests.support.oracle import GPT2_PROMPT, recorded
from tests.support.server import Server
from tests.support.tiny_models import write_tiny_model

PROMPT, TOKENS = "Hi the red apple", 8


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("backends"), MAX_LOADED_MODELS=1)
    yield server.start()
    server.stop()


def complete(server, model, prompt=PROMPT):
    reply = server.openai.completions.create(model=model, prompt=prompt, max_tokens=TOKENS, temperature=0)
    return reply.choices[0].text


def plain_greedy_text(path):
    """From the bindings' own high-level class, so that nothing of ours stands between."""
    model = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
    return model(PROMPT, max_tokens=TOKENS, temperature=0, repeat_penalty=1)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("backend", "architecture"),
    [
        ("gpt2", "gpt2"),
        ("gptneox", "gptneox"),
        ("dolly", "gptneox"),
        ("falcon", "falcon"),
        ("mpt", "mpt"),
        ("replit", "mpt"),
        ("starcoder", "starcoder"),
        ("bloomz", "bloom"),
        ("rwkv", "rwkv6"),
        ("rwkv", "rwkv7"),
    ],
)
def test_an_architecture_that_llama_cpp_runs_completes_text(server, backend, architecture):
    name = f"{backend}-{architecture}"
    path = write_tiny_model(server.models / f"{name}.gguf", architecture)
    server.add_model(name, path, backend=backend)
    assert complete(server, name) == plain_greedy_text(path) != ""


@pytest.mark.parametrize(
    ("backend", "magic", "family"),
    [("gptj", b"lmgg", "GPT-J"), ("gpt4all-j", b"lmgg", "GPT-J"), ("rwkv", b"fmgg", "RWKV 4")],
)
def test_a_2023_file_of_a_dropped_architecture_says_so(server, backend, magic, family):
    (path := server.models / f"old-{backend}.bin").write_bytes(magic + bytes(200))
    server.add_model(f"old-{backend}", path, backend=backend)
    response = server.chat(f"old-{backend}")
    assert response.is_error
    assert f"dropped the {family} architecture" in response.text


@pytest.mark.parametrize(("architecture", "family"), [("gptj", "GPT-J"), ("rwkv", "RWKV 4")])
def test_a_gguf_of_a_dropped_architecture_says_so(server, architecture, family):
    writer = gguf.GGUFWriter(path := server.models / f"dropped-{architecture}.gguf", architecture)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    server.add_model(f"dropped-{architecture}", path, backend=architecture)
    response = server.chat(f"dropped-{architecture}")
    assert response.is_error
    assert f"is a {family} model, and llama.cpp has dropped" in response.text


@pytest.mark.parametrize("backend", ["bert-embeddings", "huggingface-embeddings"])
def test_the_embedding_backends_embed(server, backend):
    server.add_model(backend, weights.pulled("minilm") / "minilm.gguf", backend=backend)
    assert len(server.openai.embeddings.create(model=backend, input="apple").data[0].embedding) == 384


def test_real_gpt2_weights_complete_as_in_transformers(server):
    (path,) = weights.pulled("openai-community/gpt2", "--quantize", "f16").glob("*.gguf")
    server.add_model("real-gpt2", path, backend="gpt2")
    assert complete(server, "real-gpt2", GPT2_PROMPT) == recorded()["openai-community/gpt2"]
