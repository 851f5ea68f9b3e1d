"""Chooses the inputs of one step. It is pure: it uses no clock, lock or native call."""

from collections.abc import Iterable, Sequence


def pack(queues: Sequence[Iterable[int]], tokens: int, sequences: int) -> list[int]:
    """Given each request's input lengths, say how many inputs to take from the front of each.

    Requests take turns, an input at a time. The first input is always taken, alone if it is
    longer than `tokens`, so a caller that rotates the queues starves none.
    """
    taken = [0] * len(queues)
    turns = [(index, iter(lengths)) for index, lengths in enumerate(queues)]
    count = 0
    while turns:
        again = []
        for index, lengths in turns:
            length = next(lengths, None)
            if length is not None and count < sequences and (length <= tokens or not count):
                taken[index] += 1
                count += 1
                tokens -= length
                again.append((index, lengths))
        turns = again
    return taken
