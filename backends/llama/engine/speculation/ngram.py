"""Guesses that a reply goes on as an earlier stretch of the prompt or the reply did."""

from backends.llama.tokens import Tokens

# Matches at least this long are all equally convincing.
LONGEST = 12
# What a sequence's own hits and misses are weighed against: this many of everyone's.
_SHARED_WEIGHT = 4.0
# A rate starts as if from this many guesses, and ends up as the mean of about that many.
_FIRST_WEIGHT, _FULL_WEIGHT = 6, 100
# A picture's cells have no token to guess.
_PICTURE = 0x10FFFF


class Record:
    """How often the guess after a match of each length was right, whether it was drafted or not."""

    def __init__(self, even_length: float = 2.0) -> None:
        """Until it has seen some, it takes a match of `even_length` tokens to be right half of the time."""
        self.rates = [length / (length + even_length) for length in range(LONGEST + 1)]
        self._weights = [_FIRST_WEIGHT] * (LONGEST + 1)

    def note(self, length: int, hit: bool) -> None:
        self._weights[length] = weight = min(self._weights[length] + 1, _FULL_WEIGHT)
        self.rates[length] += (hit - self.rates[length]) / weight


class Lookup:
    """One sequence's tokens as a string, a character each, so that searching them stays in C."""

    def __init__(self, tokens: Tokens, record: Record) -> None:
        self._text = "".join(
            map(chr, tokens if min(tokens) >= 0 else (t if t >= 0 else _PICTURE for t in tokens))
        )
        self._record = record
        # The last `_length` tokens also stand just before `_source`.
        self._source = self._length = 0
        # Misses in this sequence, and as many as the record led one to expect.
        self._misses = self._expected_misses = _SHARED_WEIGHT / 4
        self._search()

    def push(self, token: int, *, learn: bool) -> None:
        self._text += chr(token)
        hit = self._length > 0 and self._text[self._source] == self._text[-1]
        if learn and self._length:
            self._record.note(self._length, hit)
            if self._length > 1:
                self._misses = self._misses * 0.95 + (not hit)
                self._expected_misses = self._expected_misses * 0.95 + 1 - self._record.rates[self._length]
        if hit:
            self._source += 1
            self._length = min(self._length + 1, LONGEST)
        else:
            self._search()

    def chances(self, most: int, floor: float) -> list[float]:
        """For each token of the guess, the chance that it and all before it are right, down to `floor`."""
        chances: list[float] = []
        chance, rates = 1.0, self._record.rates
        surprise = (self._misses + 0.5) / (self._expected_misses + 0.5)
        for length in range(self._length, self._length + most) if self._length else ():
            chance *= rates[min(length, LONGEST)] ** surprise
            if chance < floor:
                break
            chances.append(chance)
        return chances

    def guess(self, count: int) -> list[int]:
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
