"""Runs the worker's n-gram drafter for one stream, with a recorded reply in the place of the model."""

import time
from dataclasses import dataclass
from functools import partial

from backends.llama.costs import StepCosts
from backends.llama.engine.speculation.ngram import EarlierReplies, HitRates, NgramLookup
from backends.llama.engine.speculation.reply_index import ReplyIndex
from backends.llama.engine.speculation.sizing import draft_lengths
from backends.llama.engine.speculator import DEFAULT_MAX_DRAFT, MIN_PROBABILITY
from backends.llama.tokens import common_length, pack

_KEY = ""


@dataclass
class Totals:
    # Each reply's tokens but the first, which comes from its prefill, and the token that ends it.
    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    # What the steps would cost, where a step of one token costs 1.
    cost: float = 0.0
    # The CPU time that the drafter itself took.
    drafter_s: float = 0.0


class Replayer:
    """Steps cost what the worker assumes until it has timed its own."""

    def __init__(self, index: ReplyIndex | None) -> None:
        self._index = index
        self._hit_rates = HitRates()
        self._earlier = EarlierReplies(partial(index.text, _KEY), HitRates()) if index else None
        costs = StepCosts()
        sizes = range(1, DEFAULT_MAX_DRAFT + 2)
        self._cost_by_drafted = [costs.seconds(size, 0) / costs.seconds(1, 0) for size in sizes]

    def replay(self, prompt: list[int], reply: list[int], totals: Totals) -> None:
        started, tokens, done = time.process_time(), pack(prompt + reply), len(prompt) + 1
        lookup = NgramLookup(tokens[:done], self._hit_rates, self._earlier)
        # The last step samples the token that ends the reply.
        while done <= len(tokens):
            candidates = [lookup.probabilities(DEFAULT_MAX_DRAFT, MIN_PROBABILITY)]
            (length,), _ = draft_lengths(candidates, DEFAULT_MAX_DRAFT, self._cost_by_drafted.__getitem__)
            draft = pack(lookup.propose(length) if length else ())
            accepted = common_length(draft, tokens[done : done + len(draft)])
            for token in tokens[done : done + accepted + 1]:
                lookup.push(token, learn=True)
            done += accepted + 1
            totals.steps += 1
            totals.drafted += len(draft)
            totals.accepted += accepted
            totals.cost += self._cost_by_drafted[len(draft)]
        if self._index:
            self._index.add(_KEY, tokens, len(prompt))
        totals.tokens += len(reply)
        totals.drafter_s += time.process_time() - started
