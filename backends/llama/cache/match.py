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


H = TypeVar("H", bound=Holder)


@dataclass(frozen=True, slots=True)
class Query:
    scope: str
    tokens: Tokens
    layout: Layout
    # The most that may be reused: tokens whose logits are needed must be computed.
    limit: int


@dataclass(slots=True)
class Match(Generic[H]):
    holder: H | None = None
    length: int = 0
    # The longest prefix that any cached sequence shares, usable or not, and whether that one then diverges.
    nearest: int = 0
    diverges: bool = False


def best_match(query: Query, matches: Iterable[tuple[H, int]], resumes: Callable[[H, int], bool]) -> Match[H]:
    """`matches` come longest first. `resumes` says whether a holder can go on from a length."""
    best: Match[H] = Match()
    for holder, shared in matches:
        if not best.nearest:
            best.nearest, best.diverges = shared, shared < min(len(holder.tokens), len(query.tokens))
        length = query.layout.boundary(min(shared, query.limit))
        if not length:
            break
        if resumes(holder, length):
            best.holder, best.length = holder, length
            break
    return best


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
