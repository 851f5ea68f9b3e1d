import random

import pytest

from backends.prompt.reply.lines import LineLimiter
from backends.protocol import worker_pb2 as pb


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a\n  b\n   c\n d\n  e", "a\n  b\n   c\n "),
        ("a\n\t\tb\nc", "a\n\t\tb\n"),
        ("a\n\n  b", "a\n"),
        ("a\n  b\n ", "a\n  b\n "),
        ("a b", "a b"),
    ],
)
def test_a_shallow_line_ends_the_text_however_it_is_split(text, kept):
    chance = random.Random(text)
    for _ in range(20):
        limiter = LineLimiter(pb.LineLimits(min_indent=2))
        cuts = [0, *sorted(chance.choices(range(len(text)), k=4)), len(text)]
        assert "".join(limiter.feed(text[cuts[i] : cuts[i + 1]]) for i in range(5)) == kept
        assert limiter.reached == (kept != text)


def test_time_counts_from_the_first_text_and_only_a_line_break_ends_it():
    limiter = LineLimiter(pb.LineLimits(max_predict_ms=500), iter([100, 100.4, 100.6, 100.7]).__next__)
    assert [limiter.feed(text) for text in ("a\n", "b\n", "c", "d\ne", "f")] == ["a\n", "b\n", "c", "d\n", ""]
