"""Drafts with a smaller model. It follows one sequence at a time, since drafts do not pay in a busy batch."""

import time

from backends.llama.native.context import Context
from backends.llama.tokens import Tokens, common_length, pack

# The acceptance rate that is assumed at first.
_INITIAL_RATE = 0.75
# Each step without a draft moves the rate this far back towards its start, so that the model is tried again.
_RECOVERY = 0.002
_DECAY = 0.95


class DraftModel:
    def __init__(self, context: Context, vocabulary_size: int) -> None:
        self.token_s = 0.0
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._rate = _INITIAL_RATE
        self._scope = ""
        self._tokens = pack()

    def probabilities(self, most: int) -> list[float]:
        self._rate += _RECOVERY * max(0.0, _INITIAL_RATE - self._rate)
        self.token_s *= 1 - _RECOVERY
        return [self._rate**count for count in range(1, most + 1)]

    def observe(self, drafted: int, accepted: int) -> None:
        for hit in [True] * accepted + [False] * (accepted < drafted):
            self._rate = self._rate * _DECAY + hit * (1 - _DECAY)

    def propose(self, scope: str, tokens: Tokens, count: int) -> list[int]:
        """The draft is empty while the draft model is still in prefill, which advances one batch a step."""
        context = self._context
        self._roll_back(
            min(common_length(self._tokens, tokens), len(tokens) - 1) if scope == self._scope else 0
        )
        self._scope = scope
        pending = tokens[len(self._tokens) :][: context.shape.tokens]
        if not 0 <= min(pending) <= max(pending) < self._vocabulary_size:
            return []
        draft = [self._decode(pending)]
        if len(self._tokens) < len(tokens):
            return []
        started = time.perf_counter()
        while len(draft) < count:
            draft.append(self._decode(pack(draft[-1:])))
        if count > 1:
            self.token_s = (self.token_s + (time.perf_counter() - started) / (count - 1)) / 2
        return draft

    def _roll_back(self, length: int) -> None:
        context = self._context
        if context.first_position(0) > max(0, length - context.model.window) or not context.truncate(
            0, length
        ):
            context.truncate(0, length := 0)
        del self._tokens[length:]

    def _decode(self, tokens: Tokens) -> int:
        row = self._context.add(0, tokens, len(self._tokens), 1)
        self._context.decode()
        self._tokens += tokens
        return int(self._context.logits(row)[: self._vocabulary_size].argmax())
