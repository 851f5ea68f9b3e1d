"""Checkpoints: copies, in host RAM, of a sequence's recurrent state or sliding window at earlier tokens.

That part of the state cannot be rolled back. The cells of full attention can, so a checkpoint and any longer
sequence with the same start are enough to resume from the checkpoint's token.
"""

from dataclasses import dataclass
from itertools import pairwise

from backends.llama.native.context import State

# For one sequence, as in llama-server.
MAX_CHECKPOINTS = 32
# The checkpoints near the end of a prompt, which the next prompt's replace.
NEAR_THE_END = 2


@dataclass(frozen=True, eq=False, slots=True)
class Checkpoint:
    length: int
    state: State
    # Whether it is at a user's message or a fork, where prompts may still part many requests later.
    is_lasting: bool


# Shortest first. Sequences with a common prefix share its checkpoints.
Checkpoints = tuple[Checkpoint, ...]


def up_to(checkpoints: Checkpoints, length: int) -> Checkpoints:
    return tuple(each for each in checkpoints if each.length <= length)


def resume_length(checkpoints: Checkpoints, length: int) -> int:
    """The length of the last checkpoint at or before this one, or zero."""
    return max((each.length for each in up_to(checkpoints, length)), default=0)


def total_bytes(checkpoints: Checkpoints) -> int:
    return sum(len(each.state) for each in checkpoints)


def appended(checkpoints: Checkpoints, newest: Checkpoint) -> Checkpoints:
    every = (*up_to(checkpoints, newest.length - 1), newest)
    return (*(each for each in every[:-NEAR_THE_END] if each.is_lasting), *every[-NEAR_THE_END:])


def thinned(checkpoints: Checkpoints, cap_bytes: int) -> Checkpoints:
    """Drop those that save the fewest tokens over the one before, until they fit or only one is left."""
    kept = list(checkpoints)
    while len(kept) > 1 and (len(kept) > MAX_CHECKPOINTS or total_bytes(tuple(kept)) > cap_bytes):
        gains = [end - start for start, end in pairwise([0, *(each.length for each in kept)])]
        del kept[gains.index(min(gains))]
    return tuple(kept)
