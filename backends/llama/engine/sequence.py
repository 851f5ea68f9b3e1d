"""One sequence: a prompt and the tokens generated after it. A request has one for each of its `n` replies."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from backends.llama.cache.match import Query
from backends.llama.cache.pool import Slot
from backends.llama.cache.prefix_cache import PrefixSearch
from backends.llama.engine.job import Job
from backends.llama.engine.planner import Demand
from backends.llama.engine.speculation.ngram import NgramLookup
from backends.llama.native.context import Logits
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.sampling import logprobs
from backends.llama.sampling.sampler import Sampler
from backends.prompt.contract import ReplyReader, unheld_field
from backends.protocol import worker_pb2 as pb

if TYPE_CHECKING:
    from backends.llama.sampling.constraint import Constraint, LazyConstraint, LazyGrammar

# A sequence with more uncomputed tokens than this is scheduled as a prefill, even after its prompt.
MAX_DECODE_BACKLOG = 64


class Sequence:
    def __init__(
        self,
        job: Job,
        index: int,
        vocabulary: LlamaVocabulary,
        sampler: Sampler,
        reader: ReplyReader,
        constraint: "Constraint | None",
        jump_forward: bool,
        lazy_grammar: "LazyGrammar | None" = None,
    ) -> None:
        self.job = job
        self.index = index
        self.sampler = sampler
        self.constraint = constraint
        self.tokens = job.prompt[:]
        # The number of tokens that it may still generate.
        self.remaining_tokens = job.max_tokens
        self.is_done = False
        self.has_sampled = False
        self.lookup: NgramLookup | None = None
        # The scheduler keeps the following fields. `leader` is a sequence whose prefill this one waits for.
        self.search = PrefixSearch()
        self.leader: Sequence | None = None
        self.awaited_length = 0
        # Prompt lengths at which its state is worth a checkpoint, or which other sequences wait for.
        self.breakpoints: set[int] = set()
        # Those that matter only until the chat's next request.
        self.passing_breakpoints: set[int] = set()
        self._vocabulary = vocabulary
        self._reader = reader
        self._jump_forward = jump_forward and job.top_logprobs is None
        self._sends_tokens = job.call.request.generate.delta_tokens
        self._deltas: list[pb.Delta] = []
        self._echo_is_unsent = job.echo is not None
        self._lazy_grammar = lazy_grammar
        # While a lazy grammar holds a call, this is `constraint` too.
        self._call: LazyConstraint | None = None
        # The rest of the tokens that close a thought whose budget is spent.
        self._closing: list[int] = []
        if not job.is_scoring and self.remaining_tokens:
            self._force()

    @property
    def scope(self) -> str:
        return self.job.scope

    @property
    def has_ended(self) -> bool:
        return self.is_done or self.job.is_over

    def query(self) -> Query:
        job = self.job
        limit = len(job.scores or ()) - 1 if job.is_scoring else len(self.tokens) - 1
        return Query(self.scope, self.tokens, job.layout, limit, job.question_end)

    def demand(self, slot: Slot, stops_at_breakpoints: bool) -> Demand:
        done = len(slot.tokens)
        pending = len(self.tokens) - done
        if self.has_sampled and pending <= MAX_DECODE_BACKLOG and done >= len(self.job.prompt):
            return Demand(pending, pending, decoding=True)
        distance = min((point - done for point in self.breakpoints if point > done), default=pending)
        tokens = min(pending, distance) if stops_at_breakpoints else pending
        # A picture is computed by itself, and counts as one token in the plan.
        ahead = (max(1, start - done) for start in self.job.layout.image_chunks if start >= done)
        return Demand(min([tokens, *ahead]), distance, prompt_logprobs=self.job.is_scoring)

    def score(self, index: int, logits: Logits) -> None:
        """Record a log probability of an echoed prompt, from the logits that follow its token `index`."""
        job = self.job
        if job.scores is not None and len(job.scores) == index + 1 < len(job.prompt):
            job.scores.append(self._describe(logits, job.prompt[index + 1]))

    def advance(self, logits: Logits) -> None:
        """Sample the next token, and add any that are then forced (jump-forward decoding)."""
        if not self.has_sampled:
            self.has_sampled = True
            self.job.finish_prefill()
        if not self.remaining_tokens:
            self._finish(cut_short=True)
            return
        is_forced = bool(self._closing)
        token = (
            self._closing.pop(0) if is_forced else self.sampler.sample(logits, self.tokens, self.constraint)
        )
        entry = None if self.job.top_logprobs is None else self._describe(logits, token)
        if not is_forced and self._vocabulary.ends_generation(token):
            self.job.call.completion_tokens += 1
            if entry and self.job.scores is not None:
                # Evaluation tools always drop the last entry as that of the generated token.
                entry.piece = b""
                self._deltas.append(pb.Delta(logprobs=[entry]))
            self._finish(cut_short=False)
            return
        self._append(token, entry, is_forced)
        self._force()

    @property
    def may_be_repeated(self) -> bool:
        """Whether a repeat of the request must give the same text, which a rounding error could change."""
        return self.sampler.is_repeatable and self.remaining_tokens > 1

    def flush(self) -> None:
        """Send what has been generated since the last call."""
        job = self.job
        if self._echo_is_unsent:
            self._echo_is_unsent = False
            self._deltas.insert(0, pb.Delta(text=job.echo or "", logprobs=job.scores))
        for delta in self._deltas:
            delta.choice = self.index
            job.call.send(pb.Event(delta=delta))
        self._deltas.clear()
        if self.is_done:
            job.receipt.reasoning_tokens += self._reader.reasoning_tokens
            if self.index == 0 and job.call.request.generate.return_tokens:
                job.receipt.tokens.extend(token for token in self.tokens if token >= 0)
            job.finish_sequence()

    def _describe(self, logits: Logits, token: int) -> pb.TokenLogprob:
        return logprobs.describe(logits, token, self.job.top_logprobs or 0, self._vocabulary.piece)

    def _force(self) -> None:
        """Add the end of a thought whose budget is spent, and then whatever the grammar forces."""
        self._close_thought()
        if self.is_done or not (constraint := self.constraint):
            return
        if constraint.is_complete:
            self._finish(cut_short=False)
        for token in constraint.forced() if self._jump_forward and not self.is_done else ():
            if self.is_done or self._vocabulary.ends_generation(token):
                break
            self._append(token, is_forced=True)

    def _close_thought(self) -> None:
        if not self._closing and not self.is_done and (text := self._reader.forced_close()):
            self._closing = self._vocabulary.tokenize(text, parse_special=True)
        # Without jump-forward decoding each takes a step, in which it gets its log probability.
        while self._closing and self._jump_forward and not self.is_done:
            self._append(self._closing.pop(0), is_forced=True)

    def _follow_calls(self, grammar: "LazyGrammar", deltas: Iterable[pb.Delta]) -> None:
        """Hold the reply to the lazy grammar from where a call opens to the end of its arguments."""
        written, was_held = self._reader.opened_call(), self._call is not None
        if self._call and self._call.is_over:
            self._call = None
        if self._call is None and written is not None:
            self._call = grammar.open(written)
        self.constraint = self._call
        if not (was_held or self._call):
            self._report_free_calls(deltas)

    def _report_free_calls(self, deltas: Iterable[pb.Delta]) -> None:
        """A call escapes the lazy grammar if it has left it by the time that it can be told from text."""
        ignored = self.job.receipt.ignored
        for name in (call.name for delta in deltas for call in delta.tool_calls if call.name):
            if (field := unheld_field(name)) not in ignored:
                ignored.append(field)

    def _append(self, token: int, entry: pb.TokenLogprob | None = None, is_forced: bool = False) -> None:
        self.tokens.append(token)
        self.remaining_tokens -= 1
        self.job.receipt.forced_tokens += is_forced
        self.job.call.completion_tokens += 1
        self._deltas += (deltas := self._reader.feed(token))
        if (entry or self._sends_tokens) and not self._deltas:
            self._deltas.append(pb.Delta())
        if entry:
            self._deltas[-1].logprobs.append(entry)
        if self._sends_tokens:
            self._deltas[-1].tokens.append(token)
        if self.lookup:
            self.lookup.push(token, learn=not is_forced)
        if self.constraint:
            self.constraint.consume(token)
        if self._lazy_grammar:
            self._follow_calls(self._lazy_grammar, deltas)
        if self._reader.stopped or (self.constraint and self.constraint.is_complete):
            self._finish(cut_short=False)
        elif not self.remaining_tokens:
            self._finish(cut_short=True)

    def _finish(self, *, cut_short: bool) -> None:
        self.is_done = True
        self._deltas += (deltas := self._reader.finish(cut_short=cut_short))
        if self._lazy_grammar and not self._call:
            self._report_free_calls(deltas)
