"""What a step costs on this machine, learned from the engine's own steps."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict

# Noise only adds time, so a batch size's cost is its best time. That may rise by this factor with each step.
_DRIFT = 1.002
# A size that has not run for this many steps is forgotten, so that one slow moment cannot rule it out.
_MEMORY_STEPS = 4000
# A size that a draft may have is forgotten sooner while it has seldom run: each run doubles this memory.
_FIRST_MEMORY_STEPS, _MAX_DRAFT_SIZE = 8, 32
# The prior, as shares of one token's time: the fixed cost of a batch, and the cost of each further token.
_PRIOR_BATCH, _PRIOR_SLOPE = 0.4, 0.25
_PRIOR_STEP_S = 0.01


def _prior(tokens: int) -> float:
    return 1 + _PRIOR_BATCH * (tokens > 1) + _PRIOR_SLOPE * (tokens - 1)


def _bucket(tokens: int) -> int:
    """Kernels work in tiles, so small sizes differ one by one. Larger ones keep their top three bits."""
    spare_bits = 0 if tokens <= 16 else tokens.bit_length() - 3
    return tokens >> spare_bits << spare_bits


class _Curve:
    """Step times by size, for sequences of about one length."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._scales: dict[int, float] = {}
        self._seen_at: dict[int, int] = {}
        self._runs = Counter[int]()
        self._steps = 0

    def observe(self, tokens: int, seconds: float) -> None:
        size, scale = _bucket(tokens), seconds / _prior(tokens)
        self._steps += 1
        if size in self._scales:
            scale = min(scale, self._scales[size] * _DRIFT ** (self._steps - self._seen_at[size]))
        else:
            insort(self._sizes, size)
        self._scales[size], self._seen_at[size] = scale, self._steps
        self._runs[size] += 1
        if self._steps % _FIRST_MEMORY_STEPS == 0:
            for old in [size for size in self._sizes if self._is_stale(size)]:
                self._sizes.remove(old)
                del self._scales[old]

    def _is_stale(self, size: int) -> bool:
        doublings = min(self._runs[size], 16) if 1 < size <= _MAX_DRAFT_SIZE else 16
        return self._steps - self._seen_at[size] > min(_MEMORY_STEPS, _FIRST_MEMORY_STEPS << doublings)

    def seconds(self, tokens: int) -> float:
        scale = self._scales.get(_bucket(tokens))
        if scale is None:
            # Take the faster neighbour. An optimistic estimate gets the size tried, and then it is measured.
            index = bisect_left(self._sizes, tokens)
            scale = min(self._scales[size] for size in self._sizes[max(0, index - 1) : index + 1])
        return scale * _prior(tokens)


class StepCosts:
    """`depth` is the mean length of the sequences that a step's tokens attend to."""

    def __init__(self) -> None:
        self._curves: defaultdict[int, _Curve] = defaultdict(_Curve)

    def observe(self, tokens: int, depth: int, seconds: float) -> None:
        self._curves[_band(depth)].observe(tokens, seconds)

    def seconds(self, tokens: int, depth: int) -> float:
        if not self._curves:
            return _PRIOR_STEP_S * _prior(tokens)
        band = _band(depth)
        if band not in self._curves:
            band = min(self._curves, key=lambda known: abs(known - band))
        return self._curves[band].seconds(tokens)

    def prompt_seconds(self, tokens: int, depth: int) -> float:
        return self.seconds(min(tokens, 128), depth) * max(1, tokens / 128)


def _band(depth: int) -> int:
    return (depth >> 9).bit_length()
