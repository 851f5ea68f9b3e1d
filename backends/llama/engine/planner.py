"""Shares one step among the running sequences. Pure: numbers in, numbers out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# A step with prompt tokens aims to take this long, or the time of a few steps of the live streams.
STEP_S = 0.1
STREAM_STEPS = 4
# Attention on the CPU works in tiles of this many tokens, and smaller chunks waste time.
TILE = 64
MIN_CHUNK = 16
# Short prompts that arrive together may fill this many chunks, so that their streams run in step.
BURST_CHUNKS = 4
# One step in this many serves the oldest prompt first, and the others the shortest.
ELDER_TURN = 4


class Demand(NamedTuple):
    # The most tokens that the sequence can take in this step.
    tokens: int
    # Tokens to go until it, or a sequence that waits for its prefix, can answer.
    distance: int
    # It is past its prompt.
    streaming: bool = False
    # Every token needs logits, not only the last.
    scored: bool = False


class Budget(NamedTuple):
    # Hard limits on the step's tokens and rows of logits.
    tokens: int
    outputs: int
    # The prompt tokens that keep the step short.
    chunk: int


def plan_step(demands: Sequence[Demand], budget: Budget, turn: int) -> list[int]:
    """The tokens that each sequence gets. `demands` come oldest first, and `turn` counts the steps."""
    grants = [0] * len(demands)
    tokens, outputs = budget.tokens, budget.outputs

    def grant(index: int, most: int) -> int:
        nonlocal tokens, outputs
        demand = demands[index]
        count = min(demand.tokens, most, tokens, outputs if demand.scored or not outputs else tokens)
        grants[index] = count
        tokens -= count
        outputs -= count if demand.scored else min(count, 1)
        return count

    streams = [index for index, demand in enumerate(demands) if demand.streaming]
    prompts = [index for index, demand in enumerate(demands) if not demand.streaming]
    is_elder_turn = bool(prompts) and turn % ELDER_TURN == 0
    chunk = budget.chunk
    if is_elder_turn:
        chunk -= grant(prompts.pop(0), min(chunk, max(1, tokens // 2)) if streams else chunk)
    # Streams take turns to go first, for when the batch is too small for all of them.
    first = (turn - turn // ELDER_TURN) % len(streams) if streams else 0
    for place, index in enumerate(streams[first:] + streams[:first], 1):
        grant(index, min(budget.chunk, max(1, tokens - (len(streams) - place))))
    for index in sorted(prompts, key=lambda index: demands[index].distance):
        demand = demands[index]
        if chunk == budget.chunk:
            # A short tail costs more as a step of its own than it adds to this one.
            chunk -= grant(index, chunk + chunk // 2 if demand.tokens <= chunk + chunk // 2 else chunk)
        elif demand.tokens <= min(budget.chunk, chunk + (BURST_CHUNKS - 1) * budget.chunk):
            # Only whole short prompts join: part of a long one would just delay the others' first token.
            chunk -= grant(index, demand.tokens)
    return grants


def chunk_size(seconds: Callable[[int], float], streams: int, ceiling: int) -> int:
    """The prompt tokens for one step. `seconds` gives the time of a step of so many tokens."""
    allowed_s = max(STEP_S, STREAM_STEPS * seconds(streams)) if streams else STEP_S
    size = MIN_CHUNK if streams else TILE
    while size < ceiling and seconds(streams + 2 * size) <= allowed_s * (1.5 if size < TILE else 1):
        size *= 2
    return min(size, ceiling)
