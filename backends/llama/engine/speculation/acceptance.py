"""How often the tokens of a draft model or an MTP head are accepted, and how long each takes to draft."""

# The acceptance rate that is assumed at first.
_INITIAL_RATE = 0.75
# Each step without a draft moves the rate this far back towards its start, so that the model is tried again.
_RECOVERY = 0.002
_DECAY = 0.95


class Acceptance:
    def __init__(self) -> None:
        self.token_s = 0.0
        self._rate = _INITIAL_RATE

    def probabilities(self, most: int) -> list[float]:
        """For each draft token, the probability that it and all before it are right. Call it once a step."""
        self._rate += _RECOVERY * max(0.0, _INITIAL_RATE - self._rate)
        self.token_s *= 1 - _RECOVERY
        return [self._rate**count for count in range(1, most + 1)]

    def observe(self, drafted: int, accepted: int) -> None:
        for hit in [True] * accepted + [False] * (accepted < drafted):
            self._rate = self._rate * _DECAY + hit * (1 - _DECAY)

    def observe_time(self, token_s: float) -> None:
        self.token_s = (self.token_s + token_s) / 2
