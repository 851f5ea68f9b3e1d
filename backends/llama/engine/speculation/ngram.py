"""N-gram lookup: drafts the tokens that followed an earlier occurrence of the sequence's last tokens.

It looks in the sequence itself, and then for a longer match among the earlier replies to the same API key.
"""

from collections.abc import Callable
from typing import NamedTuple

from backends.llama.tokens import Tokens

# Matches at least this long are all equally convincing.
LONGEST = 12
# Shorter matches with earlier replies gain nothing in benchmarks.drafts, and take longer to search for.
_SHORTEST_IN_REPLIES = 6
# A sequence's own hits and misses are weighed against this many from all sequences.
_SHARED_WEIGHT = 4.0
# A rate starts with the first weight, and becomes a running mean over about the second.
_FIRST_WEIGHT, _FULL_WEIGHT = 6, 100
# No token has this character, so a draft ends at it. It stands for a picture's cells, and between replies.
SEPARATOR = "\U0010ffff"


def as_text(tokens: Tokens) -> str:
    """One character for each token, so that searching them stays in C."""
    if min(tokens) >= 0:
        return "".join(map(chr, tokens))
    return "".join(chr(token) if token >= 0 else SEPARATOR for token in tokens)


class HitRates:
    """For each match length, how often the token after the match came next, drafted or not."""

    def __init__(self, even_length: float = 2.0) -> None:
        """At first, a match of `even_length` tokens is assumed to be right half of the time."""
        self.rates = [length / (length + even_length) for length in range(LONGEST + 1)]
        self._weights = [_FIRST_WEIGHT] * (LONGEST + 1)

    def observe(self, length: int, hit: bool) -> None:
        self._weights[length] = weight = min(self._weights[length] + 1, _FULL_WEIGHT)
        self.rates[length] += (hit - self.rates[length]) / weight


class EarlierReplies(NamedTuple):
    # It gives the replies as they are now, each followed by SEPARATOR.
    text: Callable[[], str]
    hit_rates: HitRates


class NgramLookup:
    """Follows one sequence."""

    def __init__(self, tokens: Tokens, hit_rates: HitRates, earlier: EarlierReplies | None = None) -> None:
        self._text = as_text(tokens)
        self._own_hit_rates = self._hit_rates = hit_rates
        self._earlier = earlier
        # The last `_length` tokens also stand just before `_source`: in `_replies`, or else in `_text`.
        self._replies = ""
        self._source = self._length = 0
        # The misses in this sequence, and the number that the shared hit rates predicted.
        self._misses = self._expected_misses = _SHARED_WEIGHT / 4
        self._search()

    def push(self, token: int, *, learn: bool) -> None:
        self._text += chr(token)
        hit = self._length > 0 and (self._replies or self._text)[self._source] == self._text[-1]
        if learn and self._length:
            self._hit_rates.observe(self._length, hit)
            if self._length > 1:
                self._misses = self._misses * 0.95 + (not hit)
                self._expected_misses = self._expected_misses * 0.95 + 1 - self._hit_rates.rates[self._length]
        if hit:
            self._source += 1
            self._length = min(self._length + 1, LONGEST)
        else:
            self._search()

    def probabilities(self, most: int, floor: float) -> list[float]:
        """For each draft token, the probability that it and all before it are right, down to `floor`."""
        if self._replies:
            most = min(most, self._replies.index(SEPARATOR, self._source) - self._source)
        probabilities: list[float] = []
        probability, rates = 1.0, self._hit_rates.rates
        surprise = (self._misses + 0.5) / (self._expected_misses + 0.5)
        for length in range(self._length, self._length + most) if self._length else ():
            probability *= rates[min(length, LONGEST)] ** surprise
            if probability < floor:
                break
            probabilities.append(probability)
        return probabilities

    def propose(self, count: int) -> list[int]:
        # A match that overlaps the end is a loop, and repeats.
        stretch = (self._replies or self._text)[self._source : self._source + count].partition(SEPARATOR)
        text = stretch[0] if stretch[1] else (stretch[0] * (count // len(stretch[0]) + 1))[:count]
        return list(map(ord, text))

    def _search(self) -> None:
        self._replies, self._hit_rates = "", self._own_hit_rates
        self._source, self._length = self._longest_match(self._text, 1)
        if self._earlier:
            replies = self._earlier.text()
            source, length = self._longest_match(replies, max(self._length + 1, _SHORTEST_IN_REPLIES))
            if length:
                self._replies, self._hit_rates = replies, self._earlier.hit_rates
                self._source, self._length = source, length

    def _longest_match(self, text: str, shortest: int) -> tuple[int, int]:
        """The end and length of the longest match of the sequence's end, and the latest among equals.

        Each search goes on from where the last one stopped, so `text` is read only once.
        """
        end, found = len(text) - 1, 0
        for length in range(shortest, min(LONGEST, len(self._text)) + 1):
            if (start := text.rfind(self._text[-length:], 0, end)) < 0:
                break
            end, found = start + length, length
        return end, found
