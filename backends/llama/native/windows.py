"""Tokenizes a long text in overlapping windows, to the same tokens as one pass.

One call of llama.cpp's tokenizer cannot be interrupted. It is also quadratic in the number of special tokens,
since `tokenizer_st_partition` walks its list of fragments from the start for each one.
"""

from collections.abc import Callable
from typing import Final

from backends.llama.tokens import common_length, pack
from backends.prompt.budget import check_time

MIN_WINDOW_CHARS: Final = 1 << 11
MAX_WINDOW_CHARS: Final = 1 << 16
# Longer than any token, so that part of it is out of reach of both cuts.
_OVERLAP_CHARS: Final = 384
# Several are tried: a run's tokens depend on where it starts, and a special token may strip long whitespace.
_OVERLAPS: Final = (*range(_OVERLAP_CHARS, _OVERLAP_CHARS + 130), 1024, 1536)

Tokenize = Callable[[str], list[int]]


def tokenize_in_windows(text: str, tokenize: Tokenize, is_hard: Callable[[str], bool]) -> list[int]:
    """A window shrinks for as long as `is_hard` says that it is too much for one call."""
    tokens: list[int] = []
    end, size = 0, MAX_WINDOW_CHARS
    while end < len(text):
        check_time()
        start, overlap, agreed_from = _overlap(text, end, tokens, tokenize)
        while size > MIN_WINDOW_CHARS and is_hard(text[start : start + size]):
            size //= 2
        window = tokenize(text[start : start + size])
        if window[:agreed_from] == overlap[:agreed_from]:
            tokens[len(tokens) - len(overlap) + agreed_from :] = window[agreed_from:]
        else:
            tokens += tokenize(text[end : start + size])
        end, size = start + size, min(2 * size, MAX_WINDOW_CHARS)
    return tokens


def _overlap(text: str, end: int, tokens: list[int], tokenize: Tokenize) -> tuple[int, list[int], int]:
    """The next window's start, the tokens from there to `end`, and the first that `tokens` agrees with.

    With no such start there is no overlap, and the text is simply cut at `end`.
    """
    for start in (end - chars for chars in _OVERLAPS if chars <= end):
        overlap = tokenize(text[start:end])
        shared = common_length(pack(reversed(overlap)), pack(tokens[: -len(overlap) - 1 : -1]))
        if 2 * shared >= len(overlap):
            return start, overlap, len(overlap) - shared
    return end, [], 0
