"""Lists of tokens, stored as arrays so that slicing and comparing them stays in C."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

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
