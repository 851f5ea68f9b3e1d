"""Guesses with a smaller model. It follows one sequence at a time: in a busy batch drafts do not pay."""

import time

from backends.llama.native.context import Context
from backends.llama.tokens import Tokens, common_length, pack

_HOPEFUL_RATE = 0.75
# Each step without a draft moves the rate this far back towards hope, so that the model is tried again.
_RECOVERY = 0.002
_DECAY = 0.95


class DraftModel:
    def __init__(self, context: Context, vocabulary_size: int) -> None:
        self.token_s = 0.0
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._rate = _HOPEFUL_RATE
        self._scope = ""
        self._tokens = pack()

    def chances(self, most: int) -> list[float]:
        self._rate += _RECOVERY * max(0.0, _HOPEFUL_RATE - self._rate)
        self.token_s *= 1 - _RECOVERY
        return [self._rate**count for count in range(1, most + 1)]

    def note(self, drafted: int, accepted: int) -> None:
        for hit in [True] * accepted + [False] * (accepted < drafted):
            self._rate = self._rate * _DECAY + hit * (1 - _DECAY)

    def guess(self, scope: str, tokens: Tokens, count: int) -> list[int]:
        """Empty while it is still reading the prompt, which it does one batch a step."""
        context = self._context
        self._rewind(min(common_length(self._tokens, tokens), len(tokens) - 1) if scope == self._scope else 0)
        self._scope = scope
        unread = tokens[len(self._tokens) :][: context.shape.tokens]
        if not 0 <= min(unread) <= max(unread) < self._vocabulary_size:
            return []
        draft = [self._read(unread)]
        if len(self._tokens) < len(tokens):
            return []
        started = time.perf_counter()
        while len(draft) < count:
            draft.append(self._read(pack(draft[-1:])))
        if count > 1:
            self.token_s = (self.token_s + (time.perf_counter() - started) / (count - 1)) / 2
        return draft

    def _rewind(self, length: int) -> None:
        context = self._context
        if context.first_position(0) > max(0, length - context.model.window) or not context.truncate(
            0, length
        ):
            context.truncate(0, length := 0)
        del self._tokens[length:]

    def _read(self, tokens: Tokens) -> int:
        row = self._context.add(0, tokens, len(self._tokens), 1)
        self._context.decode()
        self._tokens += tokens
        return int(self._context.logits(row)[: self._vocabulary_size].argmax())
