"""N-gram lookup: drafts the tokens that followed an earlier occurrence of the sequence's last tokens."""

from backends.llama.tokens import Tokens

# Matches at least this long are all equally convincing.
LONGEST = 12
# A sequence's own hits and misses are weighed against this many from all sequences.
_SHARED_WEIGHT = 4.0
# A rate starts with the first weight, and becomes a running mean over about the second.
_FIRST_WEIGHT, _FULL_WEIGHT = 6, 100
# A picture's cells have no token to draft.
_PICTURE = 0x10FFFF


class HitRates:
    """For each match length, how often the token after the match came next, drafted or not."""

    def __init__(self, even_length: float = 2.0) -> None:
        """At first, a match of `even_length` tokens is assumed to be right half of the time."""
        self.rates = [length / (length + even_length) for length in range(LONGEST + 1)]
        self._weights = [_FIRST_WEIGHT] * (LONGEST + 1)

    def observe(self, length: int, hit: bool) -> None:
        self._weights[length] = weight = min(self._weights[length] + 1, _FULL_WEIGHT)
        self.rates[length] += (hit - self.rates[length]) / weight


class NgramLookup:
    """Holds one sequence's tokens as a string of one character each, so that searching them stays in C."""

    def __init__(self, tokens: Tokens, hit_rates: HitRates) -> None:
        self._text = "".join(
            map(chr, tokens if min(tokens) >= 0 else (t if t >= 0 else _PICTURE for t in tokens))
        )
        self._hit_rates = hit_rates
        # The last `_length` tokens also stand just before `_source`.
        self._source = self._length = 0
        # The misses in this sequence, and the number that the shared hit rates predicted.
        self._misses = self._expected_misses = _SHARED_WEIGHT / 4
        self._search()

    def push(self, token: int, *, learn: bool) -> None:
        self._text += chr(token)
        hit = self._length > 0 and self._text[self._source] == self._text[-1]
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
        stretch = self._text[self._source : self._source + count].partition(chr(_PICTURE))
        text = stretch[0] if stretch[1] else (stretch[0] * (count // len(stretch[0]) + 1))[:count]
        return list(map(ord, text))

    def _search(self) -> None:
        """Find the longest earlier match of the end, and the latest among equals."""
        text, end = self._text, len(self._text) - 1
        self._length = 0
        while self._length < LONGEST and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length
