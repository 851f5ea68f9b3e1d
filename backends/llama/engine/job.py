"""One generation request inside the engine: what its choices share, and its receipt."""

import time
from dataclasses import dataclass, field

from backends.call import Call
from backends.llama.pictures import Layout
from backends.llama.tokens import Tokens, pack
from backends.protocol import worker_pb2 as pb


@dataclass(eq=False, slots=True)
class Job:
    call: Call
    prompt: Tokens
    layout: Layout
    context_size: int
    # For each choice; never more than the context leaves.
    max_tokens: int
    unfinished: int
    # Alternatives to report for each token, or None for no log probabilities.
    top_logprobs: int | None = None
    echo: str | None = None
    # The tokens that lead from the reply into the next turn of a chat.
    bridge: Tokens = field(default_factory=pack)
    # The log probabilities of an echoed prompt, as far as the first choice has computed them.
    scores: list[pb.TokenLogprob] | None = None
    receipt: pb.Finished = field(default_factory=pb.Finished)
    arrived_at: float = field(default_factory=time.perf_counter)
    started_at: float = 0.0
    answered_at: float = 0.0

    @property
    def is_scoring(self) -> bool:
        return self.scores is not None and len(self.scores) < len(self.prompt)

    @property
    def is_over(self) -> bool:
        return self.call.cancelled or self.call.ended

    def start(self, cached_tokens: int, report: pb.CacheReport) -> None:
        self.started_at = time.perf_counter()
        self.call.phase = "prefill"
        self.receipt.cached_tokens = min(cached_tokens, len(self.prompt))
        self.receipt.cache.CopyFrom(report)

    def answer(self) -> None:
        """The prompt has been read."""
        if not self.answered_at:
            self.answered_at = time.perf_counter()
            self.call.phase = "decode"

    def end_choice(self) -> None:
        self.unfinished -= 1
        if self.unfinished:
            return
        now, receipt = time.perf_counter(), self.receipt
        started_at = self.started_at or now
        answered_at = max(self.answered_at or now, started_at)
        receipt.prompt_tokens, receipt.completion_tokens = len(self.prompt), self.call.completion_tokens
        receipt.queue_ms = (started_at - self.arrived_at) * 1e3
        receipt.prefill_ms = (answered_at - started_at) * 1e3
        receipt.decode_ms = (now - answered_at) * 1e3
        self.call.send(pb.Event(finished=receipt))

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.call.fail(error)
