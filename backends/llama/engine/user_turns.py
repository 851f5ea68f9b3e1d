"""Finds the user's messages among a prompt's tokens, since later prompts part from it there."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from backends.protocol import worker_pb2 as pb

# How many times a text may turn up inside a longer word before the search for it is given up.
_MAX_MISSES = 16


def find_user_turns(
    messages: Iterable[pb.Message], tokens: Sequence[int], piece: Callable[[int], bytes]
) -> list[range]:
    """The tokens of each user message's text. A text that the template has rewritten is left out.

    A wrong answer costs only cache hits, so the texts are looked up in order, whatever the template is.
    """
    pieces = [piece(token) if token >= 0 else b"" for token in tokens]
    rendered, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    turns, cursor = [], 0
    for message in messages:
        starts = []
        for part in message.parts:
            text = part.text.strip().encode()
            if text and (start := _find_words(rendered, text, cursor)) >= 0:
                starts.append(start)
                cursor = start + len(text)
        if starts and message.role == "user":
            turns.append(range(bisect_right(ends, starts[0]), bisect_right(ends, cursor)))
    return turns


def _find_words(rendered: bytes, text: bytes, start: int) -> int:
    for _ in range(_MAX_MISSES):
        if (start := rendered.find(text, start)) < 0:
            break
        end = start + len(text)
        if not (rendered[start - 1 : start].isalnum() or rendered[end : end + 1].isalnum()):
            return start
        start += 1
    return -1
