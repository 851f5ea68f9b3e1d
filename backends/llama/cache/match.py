"""Chooses the cached prefix that a prompt starts from, and explains the choice for the receipt."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from backends.llama.pictures import Layout
from backends.llama.tokens import Tokens
from backends.protocol import worker_pb2 as pb


class Holder(Protocol):
    @property
    def tokens(self) -> Tokens: ...

    @property
    def question_end(self) -> int: ...


H = TypeVar("H", bound=Holder)


@dataclass(frozen=True, slots=True)
class Query:
    scope: str
    tokens: Tokens
    layout: Layout
    # The most that may be reused: tokens whose logits are needed must be computed.
    limit: int
    # Where the last user message ends, or zero if that is not known.
    question_end: int = 0


@dataclass(slots=True)
class Match(Generic[H]):
    holder: H | None = None
    length: int = 0
    # What the holder shares with the prompt, which is more than `length` if it resumes from a checkpoint.
    shared: int = 0
    # The longest prefix that any cached sequence shares, usable or not, and whether that one then diverges.
    nearest: int = 0
    diverges: bool = False


def best_match(query: Query, matches: Iterable[tuple[H, int]], resume: Callable[[H, int], int]) -> Match[H]:
    """`matches` come longest first. `resume` gives the most of a length that a holder can go on from."""
    best: Match[H] = Match()
    for holder, shared in matches:
        if not best.nearest:
            best.nearest, best.diverges = shared, shared < min(len(holder.tokens), len(query.tokens))
        length = query.layout.boundary(min(shared, query.limit))
        if length <= best.length:
            break
        if (usable := resume(holder, length)) > best.length:
            best.holder, best.length, best.shared = holder, usable, shared
    return best


def is_earlier_turn(holder: Holder, shared: int, question_end: int) -> bool:
    """Whether a chat has gone on from the holder's last question, though its template rewrote the answer."""
    return 0 < holder.question_end <= shared and holder.question_end < question_end


def explain(
    query: Query, source: str, reused: int, nearest: int, diverges: bool, obstacle: str
) -> pb.CacheReport:
    """`obstacle` says why less was reused than the nearest sequence shares."""
    report = pb.CacheReport(source=source if reused else "none", diverged_at=nearest if diverges else None)
    if reused < query.layout.boundary(min(nearest, len(query.tokens) - 1)):
        report.reason = f"{nearest} tokens match a cached prompt, but {obstacle}"
    elif diverges:
        report.reason = f"the prompt leaves its nearest cached neighbour at token {nearest}"
    elif not nearest:
        report.reason = "no cached prompt starts with the same token"
    elif nearest < len(query.tokens):
        report.reason = f"the prompt continues a cached one of {nearest} tokens"
    else:
        report.reason = "the whole prompt was cached; its last token is computed for the logits"
    return report
