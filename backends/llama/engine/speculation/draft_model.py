"""Drafts with a smaller model. It follows one sequence at a time, since drafts do not pay in a busy batch."""

import time
from collections.abc import Sequence

from backends.llama.engine.speculation.acceptance import Acceptance
from backends.llama.engine.speculation.stream import Stream
from backends.llama.native.context import Context
from backends.llama.tokens import Tokens, common_length, pack


class DraftModel:
    """A recurrent model needs two sequence ids. It drafts in a copy, since it cannot take a token back."""

    def __init__(self, context: Context, vocabulary_size: int) -> None:
        self.acceptance = Acceptance()
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._scope = ""
        self._tokens = pack()

    def can_draft(self, sequences: Sequence[Stream]) -> bool:
        return len(sequences) == 1

    def propose(self, sequences: Sequence[Stream], count: int) -> list[list[int]]:
        (sequence,) = sequences
        return [self._draft(sequence.scope, sequence.tokens, count)]

    def _draft(self, scope: str, tokens: Tokens, count: int) -> list[int]:
        """The draft is empty while the draft model is still in prefill, which advances one batch a step."""
        context = self._context
        self._roll_back(
            min(common_length(self._tokens, tokens), len(tokens) - 1) if scope == self._scope else 0
        )
        self._scope = scope
        pending = tokens[len(self._tokens) :][: context.shape.tokens]
        if not 0 <= min(pending) <= max(pending) < self._vocabulary_size:
            return []
        draft = [self._decode(0, pending, len(self._tokens))]
        self._tokens += pending
        if len(self._tokens) < len(tokens):
            return []
        started = time.perf_counter()
        if slot := int(context.model.recurrent):
            context.share(0, slot)
        for position in range(len(tokens), len(tokens) + count - 1):
            draft.append(self._decode(slot, pack(draft[-1:]), position))
        if slot:
            context.truncate(slot)
        else:
            self._tokens.extend(draft[:-1])
        if count > 1:
            self.acceptance.observe_time((time.perf_counter() - started) / (count - 1))
        return draft

    def _roll_back(self, length: int) -> None:
        context = self._context
        if context.first_position(0) > max(0, length - context.model.window) or not context.truncate(
            0, length
        ):
            context.truncate(0, length := 0)
        del self._tokens[length:]

    def _decode(self, slot: int, tokens: Tokens, position: int) -> int:
        row = self._context.add(slot, tokens, position, 1)
        self._context.decode()
        return int(self._context.logits(row)[: self._vocabulary_size].argmax())
