"""`overflow: trim`: what to drop from a prompt that does not fit its context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from backends.prompt.chat.turns import SYSTEM_ROLES, Turn
from backends.protocol import worker_pb2 as pb

T = TypeVar("T")


def trimmed_size(context_size: int, sampling: pb.Sampling) -> int:
    """The size to trim to. The reply gets what it asks for, up to half of the context, or else a quarter."""
    room = (
        min(sampling.max_tokens, context_size // 2) if sampling.HasField("max_tokens") else context_size // 4
    )
    return context_size - max(room, 1)


def _droppable(turns: Sequence[Turn]) -> list[list[int]]:
    """Indexes that go together, oldest first, so that roles still alternate and no result loses its call."""
    last_ask = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, turn in enumerate(turns):
        if turn.role in SYSTEM_ROLES or index == last_ask:
            continue
        # After the last question come an agent's steps: a call and its results each.
        opens = turn.role == ("user" if index < last_ask else "assistant")
        if opens or not groups or groups[-1][0] < last_ask < index:
            groups.append([])
        groups[-1].append(index)
    return groups[:-1] if groups and groups[-1][0] > last_ask else groups


def trim_turns(
    turns: Sequence[Turn],
    target: int,
    size: Callable[[Sequence[Turn]], int],
    kept_turns: int,
    shorten: Callable[[str], str],
) -> list[Turn]:
    """Drop as few old turns as reach `target`, or all that may go.

    The first `kept_turns` hold the `n_keep` tokens. They stay, and are shortened only as a last resort.
    """
    groups = _droppable(turns)
    kept = {index for group in groups if group[0] < kept_turns for index in group}
    groups = [group for group in groups if group[0] >= kept_turns]

    def without(count: int) -> list[Turn]:
        gone = {index for group in groups[:count] for index in group}
        return [turn for index, turn in enumerate(turns) if index not in gone]

    if kept and size(without(len(groups))) > target:
        turns = [
            replace(turn, parts=(shorten(turn.text),)) if i in kept else turn for i, turn in enumerate(turns)
        ]
    return without(bisect_left(range(len(groups)), True, key=lambda count: size(without(count)) <= target))


def cut_middle(items: Sequence[T], keep: int, size: int) -> list[T]:
    """The first `keep` items and then the newest. A `keep` that would leave no room gets half."""
    if len(items) <= size:
        return list(items)
    keep = size // 2 if keep >= size else keep
    return [*items[:keep], *items[len(items) - (size - keep) :]]
