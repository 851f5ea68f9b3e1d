import random
import struct

import gguf
import pytest

from gateway.catalog.weights import formats
from gateway.catalog.weights.gguf import BLOCKS, FILE_TYPES, read_facts
from tests.support.headers import GGJT_3, GGML, WHISPER, write_header


def test_facts_agree_with_the_gguf_package(tiny_weights):
    facts, reader = read_facts(tiny_weights), gguf.GGUFReader(tiny_weights)
    assert (facts.architecture, facts.file_type, facts.number("context_length")) == ("llama", "F32", 2048)
    assert facts.vocab_size == len(reader.fields["tokenizer.ggml.tokens"].data)
    assert facts.parameter_count == sum(tensor.n_elements for tensor in reader.tensors)
    assert facts.tensor_bytes == sum(tensor.n_bytes for tensor in reader.tensors)
    assert facts.metadata["tokenizer.chat_template"] == reader.fields["tokenizer.chat_template"].contents()


def test_the_tables_agree_with_the_gguf_package():
    known = {int(kind): size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    assert {kind: BLOCKS[kind] for kind in BLOCKS.keys() & known.keys()}.items() <= known.items()
    names = {int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    assert {kind: FILE_TYPES[kind] for kind in FILE_TYPES.keys() & names.keys()}.items() <= names.items()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.gguf", b"", "is empty"),
        ("x.gguf", b"\n<!DOCTYPE html><title>404", "HTML page"),
        ("x.gguf", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("x.gguf", b"Entry not found", "does not start with GGUF"),
        ("x.gguf", b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version is 1"),
        ("x.gguf", b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60), "it claims"),
        ("x.gguf", b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62), "cut off"),
        ("x.bin", GGJT_3, "llamayard convert"),
        ("x.bin", b"tjgg\x01\0\0\0", "GGJT v1"),
        ("x.bin", b"fmgg\x01\0\0\0", "GGMF"),
        ("x.bin", GGML, "unversioned GGML"),
    ],
)
def test_a_file_that_cannot_load_is_named_for_what_it_is(tmp_path, name, content, words):
    (path := tmp_path / name).write_bytes(content)
    problem = formats.problem(path)
    assert words in str(problem)
    assert str(path) in problem.cause
    assert problem.remedy


def test_sound_files_have_no_problem(tmp_path, tiny_weights):
    (whisper := tmp_path / "ggml-base.bin").write_bytes(WHISPER)
    assert (formats.problem(tiny_weights), formats.problem(whisper)) == (None, None)


def test_a_dropped_architecture_and_a_missing_part_are_named(tmp_path):
    assert "GPT-J model, and llama.cpp has dropped" in str(
        formats.problem(write_header(tmp_path / "j", "gptj"))
    )
    first = write_header(tmp_path / "x-00001-of-00002.gguf", "llama")
    assert "x-00002-of-00002.gguf is missing" in str(formats.problem(first))


def test_a_file_cut_anywhere_is_cut_off(tmp_path, tiny_weights):
    whole = tiny_weights.read_bytes()
    for length in (*range(4, 12_000, 331), len(whole) // 2, len(whole) - 1):
        (path := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        assert "cut off" in str(formats.problem(path))


def test_a_damaged_header_gives_a_model_or_a_named_problem(folder):
    keys = {".context_length": 64, ".pooling_type": 1, "general.sampling.top_k": 4, "general.file_type": 1}
    whole, chance = write_header(folder.path / "seed", "llama", keys).read_bytes(), random.Random(0)
    for round_number in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(4, 280)] = chance.choice((0, 1, 6, 7, 8, 9, 127, 255))
        path = folder.write(f"{round_number}.gguf", bytes(damaged))
        model = folder.catalog.find(path.name)
        assert model.facts or str(path) in model.warnings[0]
        path.unlink()
