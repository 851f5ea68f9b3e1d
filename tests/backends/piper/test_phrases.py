from hypothesis import given
from hypothesis import strategies as st

from backends.piper.phrases import paragraphs, phrases


@given(st.text("ab ,", max_size=80), st.integers(2, 20))
def test_phrases_are_bounded_and_lose_nothing(sentence, limit):
    found = list(phrases(sentence, limit))
    assert "".join(map("".join, found)) == sentence
    assert all(0 < len(phrase) <= limit for phrase in found)


def test_a_comma_is_a_better_cut_than_a_space():
    assert ["".join(phrase) for phrase in phrases("one two, six ten", 14)] == ["one two,", " six ten"]


def test_text_is_never_read_as_phonemes_or_commands():
    assert paragraphs("a\r\nb\x01c\r\n\r\n\n[[[d]]") == ["a b c", "[ [ [d]]"]
