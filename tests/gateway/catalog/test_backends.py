import pytest

from backends.prompt.thinking import THINKING_FORMATS
from tests.support.headers import GGJT_3, GGML, WHISPER, write_header

NAMES_OF_2023 = [
    *("llama", "gpt2", "gptj", "gpt4all-j", "gptneox", "dolly", "falcon", "mpt", "replit", "starcoder"),
    *(
        "bloomz",
        "rwkv",
        "bert-embeddings",
        "huggingface-embeddings",
        "gpt4all",
        "gpt4all-llama",
        "falcon-ggml",
    ),
]
BUILDS = ["cuda12-llama-cpp", "cpu-llama-cpp-development", "llama-cpp-avx2"]


@pytest.mark.parametrize("name", [*NAMES_OF_2023, "llama-cpp", "go-llama", "ik_llama", "GPT2", *BUILDS])
def test_localais_names_map_to_llama(folder, name):
    model = folder.model(f"backend: {name}")
    assert (model.backend, model.warnings) == ("llama", ())
    assert ("embeddings" in model.abilities) == name.endswith("embeddings")


@pytest.mark.parametrize("name", ["vllm", "transformers", "diffusers", "tinydream", "cuda12-vllm"])
def test_an_unsupported_backend_is_named_before_any_other_fault(folder, name):
    assert f"line 2: backend: the backend '{name}' is not supported" in folder.refusal(
        f"step: x\nbackend: {name}"
    )


def test_the_operators_backend_wins_over_a_built_in_name(folder):
    folder.configure(external_grpc_backends={"whisper": "127.0.0.1:1"})
    model = folder.model("backend: whisper", weights="a-name-of-its-own")
    assert (model.spec.external_target, model.spec.weights_name) == ("127.0.0.1:1", "a-name-of-its-own")
    assert (model.files, model.warnings) == ((), ())


@pytest.mark.parametrize(
    ("name", "content", "backend"),
    [
        ("speech-to-text", WHISPER, "whisper"),
        ("misnamed.gguf", WHISPER, "whisper"),
        ("voice.onnx", b"\x08\x07", "piper"),
        ("sd.safetensors", b"\x02\0\0\0\0\0\0\0{}", "diffusion"),
        ("old.bin", GGML, "llama"),
    ],
)
def test_the_file_shows_its_backend(folder, name, content, backend):
    folder.write(name, content)
    model = folder.model(weights=name)
    assert (model.backend, model.sources["backend"]) == (backend, "weights file")


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "can", "cannot"),
    [
        ("llama", {}, ["blk.0.a"], "chat", "embeddings"),
        ("bert", {}, ["blk.0.a"], "embeddings", "chat"),
        ("qwen3", {".attention.causal": False}, ["blk.0.a"], "embeddings", "chat"),
        ("qwen3", {".pooling_type": 3}, ["blk.0.a"], "embeddings", "chat"),
        ("bert", {}, ["cls.weight"], "rerank", "embeddings"),
        ("llama", {"tokenizer.chat_template": "{{ messages }}"}, ["blk.0.a"], "chat", "thinking"),
        ("flux", {}, ["double_blocks.0"], "image", "chat"),
        ("qwen3", {"tokenizer.chat_template": "<think>"}, ["blk.0.a"], "thinking", "vision"),
    ],
)
def test_a_gguf_header_shows_the_job(folder, architecture, keys, tensors, can, cannot):
    write_header(folder.path / "x.gguf", architecture, keys, tensors)
    abilities = folder.model(weights="x.gguf").abilities
    assert can in abilities
    assert cannot not in abilities


@pytest.mark.parametrize("marker", [*(each.open for each in THINKING_FORMATS), "enable_thinking"])
def test_every_thinking_format_that_the_worker_reads_is_an_ability(folder, marker):
    write_header(folder.path / "x.gguf", "llama", {"tokenizer.chat_template": f"{{{{ messages }}}}{marker}"})
    assert "thinking" in folder.model(weights="x.gguf").abilities


def test_a_chat_model_with_embeddings_on_does_both(folder):
    assert folder.model("embeddings: true").abilities >= {"chat", "embeddings"}


def test_keys_of_another_backend_are_reported(folder):
    folder.write("ears.bin", WHISPER)
    model = folder.model("context_size: 512\nparameters.language: no", weights="ears.bin")
    assert model.spec.media.language == "no"
    assert "context_size is ignored: the whisper backend does not use it" in model.warnings[0]


@pytest.mark.parametrize(
    ("backend", "family"), [("gptj", "GPT-J"), ("gpt4all-j", "GPT-J"), ("rwkv", "RWKV 4")]
)
def test_a_dropped_architecture_is_named(folder, backend, family):
    folder.write("old.bin", GGML)
    assert f"llama.cpp has dropped the {family} architecture" in folder.refusal(
        f"backend: {backend}", "old.bin"
    )


def test_2023_llama_weights_get_the_command_that_converts_them(folder):
    path = folder.write("my model.ggmlv3.bin", GGJT_3)
    assert f"`llamayard convert '{path}'`" in folder.model("backend: llama", path.name).warnings[0]


def test_a_projector_is_no_model(folder):
    write_header(folder.path / "eyes.gguf", "clip")
    assert "Name it in a model's mmproj" in folder.refusal(weights="eyes.gguf")
