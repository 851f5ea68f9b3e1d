"""A checkpoint that cannot be converted faithfully is refused, and leaves no file."""

import shutil

import pytest

from backends.convert.support import wanted_files
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def refused(tmp_path, convert):
    def run(folder, *flags):
        error = convert(folder, tmp_path / "out.gguf", *flags)["error"]
        assert list(tmp_path.iterdir()) == [folder]
        return error

    return run


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3", {"model_type": "mpnet"}, "does not know the model type 'mpnet'"),
        ("qwen3", {"quantization_config": {"bits": 4}}, "already quantised"),
        ("qwen3", {"hidden_act": "relu"}, "hidden_act: 'relu'"),
        ("qwen3", {"rope_scaling": {"type": "longrope"}}, "rope_type: 'longrope'"),
        ("qwen3", {"num_hidden_layers": "many"}, "whole number for num_hidden_layers"),
        ("qwen3", {"num_hidden_layers": 1}, "has no place in a qwen3 model of 1 layers"),
        ("qwen3", {"num_hidden_layers": 3}, "do not match the model's own description"),
        ("qwen3", {"intermediate_size": 32}, "do not match the model's own description"),
        ("smollm3", {"no_rope_layers": [1, 1, 0, 1, 1]}, "every fourth layer"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window: True"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification is not"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, "one-score reranker"),
    ],
)
def test_a_config_that_llama_cpp_cannot_follow(name, changes, words, tmp_path, refused):
    assert words in refused(write_checkpoint(tmp_path / "in", name, **changes))["cause"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is not JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("model-00002-of-00003.safetensors", None, "model-00002-of-00003.safetensors' is not in"),
        ("model-00002-of-00003.safetensors", b"version https://git-lfs", "not a whole safetensors file"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../a"}}', "The shard '../a' is not in"),
        ("modules.json", b'[{"type": "models.Dense", "path": "2_Dense"}]', "has a Dense stage"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, content, words, tmp_path, refused):
    path = write_checkpoint(tmp_path / "in", "llama3") / file
    path.write_bytes(content) if content else path.unlink()
    assert words in refused(path.parent)["cause"]


def test_an_unknown_quantisation_lists_the_known_ones(tmp_path, refused):
    assert "q4_k_m" in refused(write_checkpoint(tmp_path / "in", "qwen3"), "--quantize", "q9")["remedy"]


def test_a_full_disk_is_found_before_writing(tmp_path, refused, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert refused(write_checkpoint(tmp_path / "in", "qwen3"))["code"] == "disk_full"


def test_only_the_files_that_a_conversion_reads_are_wanted():
    wanted = ["config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json"]
    others = ["pytorch_model.bin", "onnx/config.json", "model.fp16.safetensors", "README.md", "run.py"]
    assert wanted_files(wanted + others) == wanted
