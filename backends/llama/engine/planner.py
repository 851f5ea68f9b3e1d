"""Chunked prefill: shares one step's token budget among the running sequences.

Decoding sequences get their tokens in every step, and prompts are cut into chunks that fill the rest, so a
long prompt never stalls a stream. The functions are pure.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# A step with prefill in it aims to take this long, or as long as this many decode steps if that is more.
STEP_S = 0.1
DECODE_STEPS = 4
# From this many tokens on, attention on the CPU takes its fastest path. Below it, our kernel loses little and
# ggml's much, which the measured step times show.
TILE = 64
MIN_CHUNK = 16
# A GPU needs large chunks to be fast, so streams may wait longer for one. A chunk that takes at most this
# many times as long as a tile is nearly free, as when the weights must be sent to the GPU for each step.
GPU_STEP_S = 0.25
GPU_FREE_FACTOR = 1.5
# With no stream to hold up, a step on a GPU only has to end well before the stall watchdog acts.
GPU_LONE_STEP_S = 10.0
# Short prompts that arrive together may fill this many chunks, so that they start decoding together.
BURST_CHUNKS = 4
# One step in this many serves the oldest prompt first, so that it cannot starve. Others serve the shortest.
OLDEST_FIRST_EVERY = 4


class Demand(NamedTuple):
    # The most tokens that the sequence can take in this step.
    tokens: int
    # The tokens left until it can sample, or until a sequence that waits for its prefix can start.
    distance: int
    # It is past its prompt.
    decoding: bool = False
    # Every token needs logits, not only the last.
    prompt_logprobs: bool = False


class Budget(NamedTuple):
    # Hard limits on the step's tokens and rows of logits.
    tokens: int
    outputs: int
    # The prompt tokens that keep the step short.
    chunk: int


def plan_step(demands: Sequence[Demand], budget: Budget, step: int) -> list[int]:
    """Return the number of tokens for each sequence. `demands` come oldest first; `step` is a counter."""
    grants = [0] * len(demands)
    tokens, outputs = budget.tokens, budget.outputs

    def grant(index: int, most: int) -> int:
        nonlocal tokens, outputs
        demand = demands[index]
        count = min(demand.tokens, most, tokens, outputs if demand.prompt_logprobs or not outputs else tokens)
        grants[index] = count
        tokens -= count
        outputs -= count if demand.prompt_logprobs else min(count, 1)
        return count

    decodes = [index for index, demand in enumerate(demands) if demand.decoding]
    prefills = [index for index, demand in enumerate(demands) if not demand.decoding]
    oldest_goes_first = bool(prefills) and step % OLDEST_FIRST_EVERY == 0
    chunk = budget.chunk
    if oldest_goes_first:
        chunk -= grant(prefills.pop(0), min(chunk, max(1, tokens // 2)) if decodes else chunk)
    # Decoding sequences go first in rotation, in case the batch is too small for all of them.
    first = (step - step // OLDEST_FIRST_EVERY) % len(decodes) if decodes else 0
    for place, index in enumerate(decodes[first:] + decodes[:first], 1):
        grant(index, min(budget.chunk, max(1, tokens - (len(decodes) - place))))
    for index in sorted(prefills, key=lambda index: demands[index].distance):
        demand = demands[index]
        if chunk == budget.chunk:
            # A short tail costs more as a step of its own than it adds to this one.
            chunk -= grant(index, chunk + chunk // 2 if demand.tokens <= chunk + chunk // 2 else chunk)
        elif demand.tokens <= min(budget.chunk, chunk + (BURST_CHUNKS - 1) * budget.chunk):
            # Only whole short prompts join: part of a long one would just delay the others' first token.
            chunk -= grant(index, demand.tokens)
    return grants


def chunk_size(seconds: Callable[[int], float], decodes: int, max_tokens: int) -> int:
    """Return the prefill tokens for one step. `seconds` predicts a step's time from its size."""
    allowed_s = max(STEP_S, DECODE_STEPS * seconds(decodes)) if decodes else STEP_S
    size = MIN_CHUNK if decodes else TILE
    while size < max_tokens and seconds(decodes + 2 * size) <= allowed_s * (1.5 if size < TILE else 1):
        size *= 2
    return min(size, max_tokens)


def gpu_chunk_size(seconds: Callable[[int], float], decodes: int, max_tokens: int) -> int:
    """As `chunk_size`, for a GPU, where a step's fixed cost is high and a step cannot be aborted."""
    allowed_s = max(GPU_STEP_S, DECODE_STEPS * seconds(decodes)) if decodes else GPU_LONE_STEP_S
    allowed_s = max(allowed_s, GPU_FREE_FACTOR * seconds(decodes + TILE))
    size = max_tokens
    while size > TILE and seconds(decodes + size) > allowed_s:
        size = max(TILE, size // 2)
    return size
