"""The tokens and times of one stream, as far as it has come."""

import time
from typing import Final

from backends.external.http import wire
from backends.protocol import worker_pb2 as pb

BYTES_PER_TOKEN: Final = 4


def estimate_prompt(job: pb.Generate) -> int:
    """For a server that has not given its count, so that cancelling is no way around a quota."""
    if job.completion.prompt.tokens:
        return len(job.completion.prompt.tokens)
    pictures = sum(len(part.image) for message in job.chat.messages for part in message.parts)
    return (job.chat.ByteSize() + job.completion.ByteSize() - pictures) // BYTES_PER_TOKEN + 1


class Counts:
    """The server's own figures where it gives them. Otherwise each piece of a reply counts as a token."""

    def __init__(self, prompt_estimate: int, by_choice: bool) -> None:
        """With `by_choice`, the usage beside a choice counts only that choice, as vLLM's does."""
        self._figures = pb.Finished(prompt_tokens=prompt_estimate)
        self._by_choice: dict[int, int] | None = {} if by_choice else None
        self._started_at = time.monotonic()
        self._first_at: float | None = None
        self.is_exact = False

    @property
    def prompt_tokens(self) -> int:
        return self._figures.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return min(self._figures.cached_tokens, self._figures.prompt_tokens)

    @property
    def completion_tokens(self) -> int:
        return self._figures.completion_tokens

    def add(self, chunk: wire.Chunk, pieces: int) -> None:
        figures = self._figures
        figures.completion_tokens += pieces
        if pieces and self._first_at is None:
            self._first_at = time.monotonic()
        if progress := chunk.prompt_progress:
            figures.prompt_tokens, figures.cached_tokens = progress.total, progress.cache
        if timings := chunk.timings:
            figures.cached_tokens, figures.completion_tokens = timings.cache_n, max(timings.predicted_n, 0)
            figures.prefill_ms, figures.decode_ms = (
                max(timings.prompt_ms or 0, 0),
                max(timings.predicted_ms or 0, 0),
            )
            figures.drafted_tokens, figures.accepted_draft_tokens = timings.draft_n, timings.draft_n_accepted
        if (usage := chunk.usage) and usage.prompt_tokens:
            self.is_exact = True
            figures.prompt_tokens, figures.completion_tokens = (
                usage.prompt_tokens,
                usage.completion_tokens or 0,
            )
            if chunk.choices and self._by_choice is not None:
                self._by_choice[chunk.choices[0].index] = figures.completion_tokens
                figures.completion_tokens = sum(self._by_choice.values())
            if details := usage.prompt_tokens_details:
                figures.cached_tokens = details.cached_tokens or 0
            if details := usage.completion_tokens_details:
                figures.reasoning_tokens = details.reasoning_tokens or 0

    def add_to(self, finished: pb.Finished) -> None:
        """The choices of a request share a prompt, which counts once."""
        figures, now = self._figures, time.monotonic()
        if not finished.prompt_tokens:
            finished.prompt_tokens, finished.cached_tokens = self.prompt_tokens, self.cached_tokens
        for name in ("completion_tokens", "reasoning_tokens", "drafted_tokens", "accepted_draft_tokens"):
            setattr(finished, name, getattr(finished, name) + getattr(figures, name))
        first_at = self._first_at or now
        finished.prefill_ms += figures.prefill_ms or (first_at - self._started_at) * 1000
        finished.decode_ms += figures.decode_ms or (now - first_at) * 1000
