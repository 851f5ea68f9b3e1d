"""Speculative decoding: proposes a step's draft tokens, which the model runner then verifies.

Drafts come from n-gram lookup or from a draft model, whichever is expected to be faster. There are none when
plain decoding is expected to beat both.
"""

from backends.llama.costs import StepCosts
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculation.draft_model import DraftModel
from backends.llama.engine.speculation.ngram import HitRates, NgramLookup
from backends.llama.engine.speculation.sizing import draft_lengths

DEFAULT_MAX_DRAFT = 31
# A draft token that is less likely than this to be accepted seldom pays, and weighing it slows each step.
MIN_PROBABILITY = 0.25


class Speculator:
    def __init__(self, costs: StepCosts, max_draft: int, model: DraftModel | None) -> None:
        self._costs = costs
        self._max_draft = max_draft
        self._model = model
        self._model_drafted = False
        # Sampled text repeats itself less than greedy text does.
        self._hit_rates = {True: HitRates(), False: HitRates(even_length=5.0)}

    def propose(self, sequences: list[Sequence], tokens: int, depth: int, spare: int) -> list[list[int]]:
        """Return a draft for each sequence of a step that has `tokens` already and can take `spare` more."""
        self._model_drafted = False
        limits = [min(self._max_draft, sequence.remaining_tokens - 1, spare) for sequence in sequences]
        lookups = [sequence.lookup or self._start(sequence) for sequence in sequences]
        candidates = [
            lookup.probabilities(most, MIN_PROBABILITY) for lookup, most in zip(lookups, limits, strict=True)
        ]
        model = self._model if len(sequences) == 1 else None
        if not (model or any(candidates)):
            return [[] for _ in sequences]
        step_s = self._costs.seconds
        # Forced tokens are computed either way, so only what a draft adds to a plain step counts.
        sunk_s = step_s(tokens, depth) - step_s(len(sequences), depth)
        least_s = step_s(len(sequences), depth) / 2

        def seconds(drafted: int) -> float:
            return max(least_s, step_s(tokens + drafted, depth) - sunk_s)

        lengths, rate = draft_lengths(candidates, spare, seconds)
        if model:
            (length,), model_rate = draft_lengths(
                [model.probabilities(limits[0])],
                spare,
                lambda drafted: seconds(drafted) + drafted * model.token_s,
            )
            if length and model_rate > rate:
                self._model_drafted = True
                sequence = sequences[0]
                return [
                    _allowed(
                        sequence,
                        model.propose(sequence.job.call.request.cache_scope, sequence.tokens, length),
                    )
                ]
        return [
            _allowed(sequence, lookup.propose(length)) if length else []
            for sequence, lookup, length in zip(sequences, lookups, lengths, strict=True)
        ]

    def observe(self, drafted: int, accepted: int) -> None:
        if self._model and self._model_drafted:
            self._model.observe(drafted, accepted)

    def _start(self, sequence: Sequence) -> NgramLookup:
        sequence.lookup = NgramLookup(sequence.tokens, self._hit_rates[sequence.sampler.is_greedy])
        return sequence.lookup


def _allowed(sequence: Sequence, draft: list[int]) -> list[int]:
    return draft[: sequence.constraint.allowed_length(draft)] if sequence.constraint and draft else draft
