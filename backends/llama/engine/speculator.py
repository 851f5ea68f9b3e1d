"""Picks the drafts of a step, from whichever source promises more, or none."""

from backends.llama.costs import StepCosts
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculation.draft_model import DraftModel
from backends.llama.engine.speculation.ngram import Lookup, Record
from backends.llama.engine.speculation.sizing import draft_lengths

DEFAULT_MAX_DRAFT = 31
# A token with a smaller chance than this is seldom worth its place, and weighing it costs every step.
MIN_CHANCE = 0.25


class Speculator:
    def __init__(self, costs: StepCosts, max_draft: int, model: DraftModel | None) -> None:
        self._costs = costs
        self._max_draft = max_draft
        self._model = model
        self._model_drafted = False
        # Sampled text repeats itself less than greedy text does.
        self._records = {True: Record(), False: Record(even_length=5.0)}

    def drafts(self, sequences: list[Sequence], tokens: int, depth: int, room: int) -> list[list[int]]:
        """A draft for each of the streams in a step that has `tokens` already, and `room` for more."""
        self._model_drafted = False
        limits = [min(self._max_draft, sequence.room - 1, room) for sequence in sequences]
        lookups = [sequence.lookup or self._start(sequence) for sequence in sequences]
        offers = [lookup.chances(most, MIN_CHANCE) for lookup, most in zip(lookups, limits, strict=True)]
        model = self._model if len(sequences) == 1 else None
        if not (model or any(offers)):
            return [[] for _ in sequences]
        step_s = self._costs.seconds
        # Forced tokens are computed either way, so only what a draft adds to a plain step counts.
        sunk_s = step_s(tokens, depth) - step_s(len(sequences), depth)
        least_s = step_s(len(sequences), depth) / 2

        def seconds(drafted: int) -> float:
            return max(least_s, step_s(tokens + drafted, depth) - sunk_s)

        lengths, rate = draft_lengths(offers, room, seconds)
        if model:
            (length,), model_rate = draft_lengths(
                [model.chances(limits[0])], room, lambda drafted: seconds(drafted) + drafted * model.token_s
            )
            if length and model_rate > rate:
                self._model_drafted = True
                sequence = sequences[0]
                return [
                    _allowed(
                        sequence, model.guess(sequence.job.call.request.cache_scope, sequence.tokens, length)
                    )
                ]
        return [
            _allowed(sequence, lookup.guess(length)) if length else []
            for sequence, lookup, length in zip(sequences, lookups, lengths, strict=True)
        ]

    def note(self, drafted: int, accepted: int) -> None:
        if self._model and self._model_drafted:
            self._model.note(drafted, accepted)

    def _start(self, sequence: Sequence) -> Lookup:
        sequence.lookup = Lookup(sequence.tokens, self._records[sequence.sampler.is_greedy])
        return sequence.lookup


def _allowed(sequence: Sequence, draft: list[int]) -> list[int]:
    return draft[: sequence.constraint.allowed_length(draft)] if sequence.constraint and draft else draft
