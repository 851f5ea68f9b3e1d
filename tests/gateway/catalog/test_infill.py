import re

import pytest

from gateway.catalog.weights import gguf
from gateway.catalog.weights.infill import SPELLINGS, can_infill, spelt_roles
from tests.support.llama_source import llama_source


def test_only_a_whole_token_counts():
    strings = b"".join(len(text).to_bytes(8, "little") + text for text in (b"<PRE>", b"<SUF>x", b"x<MID>"))
    assert list(spelt_roles(strings)) == ["pre"]


def test_each_role_comes_from_a_key_or_a_spelling():
    keys = {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.suffix_token_id"}
    assert can_infill(keys, {"mid"})
    assert not can_infill(keys, {"pre"})


@pytest.mark.parametrize(("name", "roles"), [("starcoder", {"pre", "suf", "mid"}), ("llama-spm", set())])
def test_real_vocabularies(name, roles, monkeypatch):
    # Chunks this small end inside most tokens.
    monkeypatch.setattr(gguf, "_CHUNK_BYTES", 9)
    with (llama_source() / f"models/ggml-vocab-{name}.gguf").open("rb") as file:
        assert gguf._Header(file).read().infill_roles == roles


@pytest.mark.parametrize("role", SPELLINGS)
def test_spellings_are_those_of_llama_cpp(role):
    source = (llama_source() / "src/llama-vocab.cpp").read_text()
    search = re.search(rf"// find FIM_{role.upper()} token.*?= t\.second", source, re.DOTALL)[0]
    assert set(re.findall(r't\.first == "(.*?)"', search)) == set(SPELLINGS[role].split())
