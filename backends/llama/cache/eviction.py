"""What a full tier gives up: the least recently used entry of the API key that holds the most."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# What follows this in a scope tells apart the caches of one key.
VARIANT_SEPARATOR = "\0"


def key_of(scope: str) -> str:
    return scope.partition(VARIANT_SEPARATOR)[0]


def eviction_order(
    oldest_first: Iterable[T], key: Callable[[T], Hashable], size: Callable[[T], int]
) -> Iterator[T]:
    """Each entry in turn, given that those before it have gone. Of two equal keys, the older entry goes."""
    queues: dict[Hashable, deque[tuple[int, T]]] = {}
    held: Counter[Hashable] = Counter()
    for rank, entry in enumerate(oldest_first):
        queues.setdefault(owner := key(entry), deque()).append((rank, entry))
        held[owner] += size(entry)
    while queues:
        owner = max(queues, key=lambda each: (held[each], -queues[each][0][0]))
        _, entry = queues[owner].popleft()
        held[owner] -= size(entry)
        if not queues[owner]:
            del queues[owner]
        yield entry
