"""Speculative decoding: proposes a step's draft tokens, which the model runner then verifies.

Drafts come from n-gram lookup, or from a draft model or an MTP head, whichever is expected to be faster.
There are none when plain decoding is expected to beat both.
"""

from functools import partial

from backends.llama.costs import StepCosts
from backends.llama.engine.batch import Chunk
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculation.draft_model import DraftModel
from backends.llama.engine.speculation.mtp_head import MtpHead
from backends.llama.engine.speculation.ngram import EarlierReplies, HitRates, NgramLookup
from backends.llama.engine.speculation.reply_index import ReplyIndex
from backends.llama.engine.speculation.sizing import draft_lengths, equal_draft_lengths

DEFAULT_MAX_DRAFT = 31
# A draft token that is less likely than this to be accepted seldom pays, and weighing it slows each step.
MIN_PROBABILITY = 0.25


class Speculator:
    """`snapshots` is how many tokens a recurrent state can take back, or 0 for a model without one."""

    def __init__(
        self,
        costs: StepCosts,
        max_draft: int,
        model: DraftModel | MtpHead | None,
        snapshots: int = 0,
        replies: ReplyIndex | None = None,
    ) -> None:
        self.head = model if isinstance(model, MtpHead) else None
        self._costs = costs
        self._max_draft = max_draft
        self._model = model
        self._snapshots = snapshots
        self._replies = replies
        self._model_drafted = False
        # Sampled text repeats itself less than greedy text does.
        self._hit_rates = {True: HitRates(), False: HitRates(even_length=5.0)}
        self._reply_hit_rates = {True: HitRates(), False: HitRates(even_length=5.0)}

    def propose(self, chunks: list[Chunk], tokens: int, depth: int, spare: int) -> list[list[int]]:
        """Return a draft for each chunk of a step that has `tokens` already and can take `spare` more."""
        self._model_drafted = False
        sequences = [chunk.sequence for chunk in chunks]
        if not self._snapshots:
            return self._propose(sequences, tokens, depth, spare, self._max_draft)
        # llama.cpp keeps snapshots only for a run of at most 1 + snapshots tokens. It also computes runs of
        # unequal length in several passes, and a later pass can overwrite the snapshots of an earlier one.
        width = len(chunks[0].tokens)
        if width > self._snapshots or any(len(chunk.tokens) != width for chunk in chunks):
            return [[] for _ in chunks]
        most = min(self._max_draft, 1 + self._snapshots - width)
        drafts = self._propose(sequences, tokens, depth, spare, most)
        shortest = min(map(len, drafts))
        return [draft[:shortest] for draft in drafts]

    def observe(self, drafted: int, accepted: int) -> None:
        if self._model and self._model_drafted:
            self._model.acceptance.observe(drafted, accepted)

    def remember(self, sequence: Sequence) -> None:
        """Let an ended sequence's reply draft for later requests with the same API key."""
        if self._replies:
            self._replies.add(_key(sequence), sequence.tokens, len(sequence.job.prompt))

    def _propose(
        self, sequences: list[Sequence], tokens: int, depth: int, spare: int, most: int
    ) -> list[list[int]]:
        limits = [min(most, sequence.remaining_tokens - 1, spare) for sequence in sequences]
        lookups = [sequence.lookup or self._start(sequence) for sequence in sequences]
        candidates = [
            lookup.probabilities(limit, MIN_PROBABILITY)
            for lookup, limit in zip(lookups, limits, strict=True)
        ]
        model = self._model if self._model and self._model.can_draft(sequences) else None
        if not (model or any(candidates)):
            return [[] for _ in sequences]
        step_s = self._costs.seconds
        # Forced tokens are computed either way, so only what a draft adds to a plain step counts.
        sunk_s = step_s(tokens, depth) - step_s(len(sequences), depth)
        least_s = step_s(len(sequences), depth) / 2

        def seconds(drafted: int) -> float:
            return max(least_s, step_s(tokens + drafted, depth) - sunk_s)

        lengths, rate = (equal_draft_lengths if self._snapshots else draft_lengths)(
            candidates, spare, seconds
        )
        if model:
            (length, *_), model_rate = equal_draft_lengths(
                [model.acceptance.probabilities(min(limits))] * len(sequences),
                spare,
                lambda drafted: seconds(drafted) + drafted / len(sequences) * model.acceptance.token_s,
            )
            if length and model_rate > rate:
                self._model_drafted = True
                return list(map(_allowed, sequences, model.propose(sequences, length)))
        return [
            _allowed(sequence, lookup.propose(length)) if length else []
            for sequence, lookup, length in zip(sequences, lookups, lengths, strict=True)
        ]

    def _start(self, sequence: Sequence) -> NgramLookup:
        is_greedy, earlier = sequence.sampler.is_greedy, None
        if self._replies:
            text = partial(self._replies.text, _key(sequence))
            earlier = EarlierReplies(text, self._reply_hit_rates[is_greedy])
        sequence.lookup = NgramLookup(sequence.tokens, self._hit_rates[is_greedy], earlier)
        return sequence.lookup


def _key(sequence: Sequence) -> str:
    """Not `sequence.scope`, which varies with adapter scales, and would let one key take many shares."""
    return sequence.job.call.request.cache_scope


def _allowed(sequence: Sequence, draft: list[int]) -> list[int]:
    return draft[: sequence.constraint.allowed_length(draft)] if sequence.constraint and draft else draft
