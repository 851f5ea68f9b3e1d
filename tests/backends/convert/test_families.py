"""Converted checkpoints against what transformers computes from the same files."""

import json

import gguf
import numpy as np
import pytest

from backends.convert.support import QUANTIZATIONS
from tests.support.checkpoints import CHECKPOINTS, TEXT, write_checkpoint
from tests.support.oracle import KEPT_VALUES, recorded


def last_logits(model, tokens):
    model.eval(tokens)
    return model.scores[len(tokens) - 1, :KEPT_VALUES]


def metadata(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tokens_and_outputs_match_transformers(name, tmp_path, convert, load):
    expected, is_encoder = recorded()[name], "bert" in name
    last = convert(write_checkpoint(tmp_path / name, name), tmp_path / "out.gguf")
    assert last["result"]["kind"] == ("embeddings" if is_encoder else "completion")
    model = load(tmp_path / "out.gguf", embedding=is_encoder, logits_all=not is_encoder)
    tokens = model.tokenize(TEXT.encode())
    assert tokens == expected["tokens"]
    values = model.embed(TEXT)[:KEPT_VALUES] if is_encoder else last_logits(model, tokens)
    np.testing.assert_allclose(values, expected["values"], atol=0.02)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.slow
def test_every_quantisation_keeps_the_logits_close(quantization, tmp_path, convert, load):
    expected = recorded()["mistral"]
    convert(
        write_checkpoint(tmp_path / "in", "mistral"),
        tmp_path / "out.gguf",
        "--quantize",
        quantization.upper(),
    )
    stored = gguf.LlamaFileType(metadata(tmp_path / "out.gguf")["general.file_type"])
    assert stored.name.lower().endswith(f"_{quantization}")
    logits = last_logits(load(tmp_path / "out.gguf", logits_all=True), expected["tokens"])
    assert np.corrcoef(logits, expected["values"])[0, 1] > (
        0.995 if quantization in QUANTIZATIONS[:5] else 0.7
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.gguf"]


def test_chat_templates_are_carried_over(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "in", "qwen3")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert convert(folder, tmp_path / "out.gguf")["result"]["kind"] == "chat"
    found = metadata(tmp_path / "out.gguf")
    assert (found["tokenizer.chat_template"], found["tokenizer.chat_template.tool_use"]) == ("plain", "tools")


def test_the_end_token_of_generation_config_also_ends_a_reply(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "in", "qwen3")
    (folder / "generation_config.json").write_text('{"eos_token_id": [0]}')
    convert(folder, tmp_path / "out.gguf")
    found = metadata(tmp_path / "out.gguf")
    assert (found["tokenizer.ggml.eos_token_id"], found["tokenizer.ggml.eot_token_id"]) == (2, 0)


def test_a_decoder_with_a_pooling_stage_is_an_embedding_model(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "in", "qwen3")
    (folder / "modules.json").write_text(
        '[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'
    )
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        '{"pooling_mode_lasttoken": true, "pooling_mode_cls_token": false}'
    )
    assert convert(folder, tmp_path / "out.gguf")["result"]["kind"] == "embeddings"
    assert metadata(tmp_path / "out.gguf")["qwen3.pooling_type"] == gguf.PoolingType.LAST


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_older_tokenizer_files_as_windows_saves_them(name, tmp_path, convert, load):
    folder = write_checkpoint(tmp_path / "in", name)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    files = {"config.json": (folder / "config.json").read_text()}
    if name == "gpt2":
        merges = "".join(f"{first} {second}\n" for first, second in model["merges"])
        files |= {"vocab.json": json.dumps(model["vocab"]), "merges.txt": f"#version: 0.2\n{merges}"}
    else:
        files["vocab.txt"] = "".join(f"{text}\n" for text in model["vocab"])
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8-sig", newline="\r\n")
    convert(folder, tmp_path / "out.gguf")
    assert load(tmp_path / "out.gguf", vocab_only=True).tokenize(TEXT.encode()) == recorded()[name]["tokens"]
