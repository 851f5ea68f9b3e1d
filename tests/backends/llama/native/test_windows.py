"""A long text, tokenized in windows, against one pass of llama.cpp's tokenizer."""

import random
from pathlib import Path

import pytest

from backends.llama.native import windows
from tests.backends.prompt.support import vocabulary

PROSE = (Path(__file__).parents[4] / "README.md").read_text()


def mixed_text(special, seed):
    chance = random.Random(seed)
    bits = [*special, *special, " ", "\n", "\n\n", "a", "7", "=", "é", "日本語", "🦙", " the", "<", "'s"]
    parts = []
    for _ in range(150):
        start = chance.randrange(len(PROSE))
        parts.append(chance.choice(bits) * chance.choice([1, 1, 2, 9, 40, 300]))
        parts.append(PROSE[start : start + chance.choice([0, 0, 5, 200])])
    return "".join(parts)


@pytest.mark.parametrize("name", ["gpt-2", "qwen2", "llama-spm", "phi-3", "gpt-neox", "bert-bge"])
@pytest.mark.parametrize("parse_special", [True, False])
def test_windows_give_the_tokens_of_one_pass(monkeypatch, name, parse_special):
    monkeypatch.setattr(windows, "MAX_WINDOW_CHARS", windows.MIN_WINDOW_CHARS)
    tokenizer = vocabulary(name)
    text = mixed_text(sorted(tokenizer.control_tokens)[-2:], seed=0)
    whole = tokenizer._tokenize(text, parse_special, False)
    assert tokenizer.tokenize(text, parse_special=parse_special) == whole


def test_no_call_gets_enough_special_tokens_for_their_quadratic_cost_to_matter(monkeypatch):
    tokenizer, counts = vocabulary("qwen2"), []
    pair, native = tokenizer.tokenize("<|im_end|>a", parse_special=True), tokenizer._tokenize

    def counted(text, parse_special, add_special):
        counts.append(text.count("<|im_end|>"))
        return native(text, parse_special, add_special)

    monkeypatch.setattr(tokenizer, "_tokenize", counted)
    assert tokenizer.tokenize("<|im_end|>a" * 20_000, parse_special=True) == pair * 20_000
    assert max(counts) <= 512
    assert sum(counts) < 30_000
