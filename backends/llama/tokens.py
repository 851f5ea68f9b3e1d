"""Lists of tokens, stored as arrays so that slicing and comparing them stays in C."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = "array[int]"


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("q", tokens)


def common_length(first: Tokens, second: Tokens) -> int:
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low


def token_counts(history: Tokens, start: int, last_n: int) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The distinct tokens among the last `last_n` from `start` on, and how often each occurs."""
    recent = np.frombuffer(history[start if last_n < 0 else max(start, len(history) - last_n) :], np.int64)
    return np.unique(recent[recent >= 0], return_counts=True)
