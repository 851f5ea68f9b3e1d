import pytest

from gateway.catalog.weights import gguf
from gateway.catalog.weights.infill import can_infill, spelt_roles
from tests.support.llama_source import vocabulary_file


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
    with vocabulary_file(name).open("rb") as file:
        assert gguf._Header(file).read().infill_roles == roles
