"""One generation request inside the engine: what its `n` sequences share, and its receipt."""

import time
from dataclasses import dataclass, field

from backends.call import Call
from backends.llama.engine.adapters import Scales, cache_scope
from backends.llama.pictures import Layout
from backends.llama.tokens import Tokens, pack
from backends.protocol import worker_pb2 as pb


@dataclass(eq=False, slots=True)
class Job:
    call: Call
    prompt: Tokens
    layout: Layout
    context_size: int
    # The limit for each sequence. It is never more than the context has left.
    max_tokens: int
    unfinished: int
    # Alternatives to report for each token, or None for no log probabilities.
    top_logprobs: int | None = None
    echo: str | None = None
    lora: Scales = None
    # The template's tokens between this reply and the user's next message.
    turn_separator: Tokens = field(default_factory=pack)
    # The tokens of each user message, if the model needs checkpoints.
    user_turns: list[range] = field(default_factory=list)
    # The log probabilities of an echoed prompt, as far as the first sequence has computed them.
    scores: list[pb.TokenLogprob] | None = None
    receipt: pb.Finished = field(default_factory=pb.Finished)
    arrived_at: float = field(default_factory=time.perf_counter)
    started_at: float = 0.0
    first_token_at: float = 0.0

    @property
    def scope(self) -> str:
        return cache_scope(self.call.request.cache_scope, self.lora)

    @property
    def is_scoring(self) -> bool:
        return self.scores is not None and len(self.scores) < len(self.prompt)

    @property
    def question_end(self) -> int:
        return self.user_turns[-1].stop if self.user_turns else 0

    @property
    def is_over(self) -> bool:
        return self.call.cancelled or self.call.ended

    def start(self, cached_tokens: int, report: pb.CacheReport) -> None:
        self.started_at = time.perf_counter()
        self.call.phase = "prefill"
        self.call.cached_tokens = self.receipt.cached_tokens = min(cached_tokens, len(self.prompt))
        self.receipt.cache.CopyFrom(report)

    def finish_prefill(self) -> None:
        """Call this when a sequence has computed the prompt. Only the first call counts."""
        if not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self.call.phase = "decode"

    def finish_sequence(self) -> None:
        self.unfinished -= 1
        if self.unfinished:
            return
        now, receipt = time.perf_counter(), self.receipt
        started_at = self.started_at or now
        first_token_at = max(self.first_token_at or now, started_at)
        receipt.prompt_tokens, receipt.completion_tokens = len(self.prompt), self.call.completion_tokens
        receipt.queue_ms = (started_at - self.arrived_at) * 1e3
        receipt.prefill_ms = (first_token_at - started_at) * 1e3
        receipt.decode_ms = (now - first_token_at) * 1e3
        self.call.send(pb.Event(finished=receipt))

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.call.fail(error)
