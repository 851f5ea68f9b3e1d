"""llama-server's `timings` object, from what the worker measured."""

from collections.abc import Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.common.wire import Json


def timings(ends: Sequence[pb.Finished], choice_count: int = 1) -> Json:
    """The totals of a request's jobs."""
    cached = sum(end.cached_tokens for end in ends)
    computed = max(sum(end.prompt_tokens for end in ends) - cached, 0)
    predicted = sum(end.completion_tokens for end in ends)
    # Each choice's first token comes with the prompt, so it takes none of the decode time.
    steps = max(predicted - choice_count, 0)
    result = {
        "cache_n": cached,
        "prompt_n": computed,
        **_rates("prompt", computed, sum(end.prefill_ms for end in ends)),
        "predicted_n": predicted,
        **_rates("predicted", steps, sum(end.decode_ms for end in ends)),
    }
    if drafted := sum(end.drafted_tokens for end in ends):
        result |= {"draft_n": drafted, "draft_n_accepted": sum(end.accepted_draft_tokens for end in ends)}
    return result


def _rates(phase: str, tokens: int, elapsed_ms: float) -> Json:
    return {
        f"{phase}_ms": round(elapsed_ms, 3),
        f"{phase}_per_token_ms": round(elapsed_ms / tokens, 3) if tokens else 0.0,
        f"{phase}_per_second": round(1000 * tokens / elapsed_ms, 3) if elapsed_ms > 0 else 0.0,
    }
