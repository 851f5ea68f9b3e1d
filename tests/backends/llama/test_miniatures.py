"""Tests of the cache rely on these properties of the miniatures."""

import pytest

from tests.support.miniatures import FAMILIES, write_miniature
from tests.support.tiny_models import TOKENS

LETTERS = [token for token, (text, _) in enumerate(TOKENS) if text.isalpha()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_depends_on_tokens_beyond_the_window(load, tmp_path, family):
    path = write_miniature(tmp_path / "model.gguf", family, keys={"attention.sliding_window": 16})
    model, text = load(path, parallel=1), LETTERS * 4
    first, second = (model.ask([start] * 8 + text, logprobs=0) for start in LETTERS[:2])
    with pytest.raises(AssertionError):
        first.assert_same_as(second)


def test_a_seed_gives_the_same_file_and_a_vocabulary_can_be_borrowed(tiny, tmp_path):
    own = write_miniature(tmp_path / "own.gguf", "hybrid").read_bytes()
    assert write_miniature(tmp_path / "borrowed.gguf", "hybrid", vocabulary=tiny()).read_bytes() == own
    assert write_miniature(tmp_path / "other.gguf", "hybrid", seed=1).read_bytes() != own
