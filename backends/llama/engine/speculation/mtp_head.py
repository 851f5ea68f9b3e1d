"""Drafts with the model's own multi-token prediction (MTP) head.

The head reads each token together with the model's hidden state of the token before, and predicts the next.
Hidden states exist only for tokens that the model computes, so the head's KV cache is apart from the prefix
cache. It keeps its last few sequences, and skips any cached tokens that it has not seen. That can only make
a draft worse, since the model verifies each one.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from backends.errors import WorkerError
from backends.llama.engine.speculation.acceptance import Acceptance
from backends.llama.engine.speculation.stream import Stream
from backends.llama.native.mtp import HeadContext, Hidden
from backends.llama.tokens import Tokens, common_length, pack

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Slot:
    """One sequence id of the head."""

    id: int
    # The hidden state before each token that the head has not read yet, and then that of the last token.
    hidden: Hidden
    owner: Stream | None = None
    scope: str = ""
    # The tokens that the model has computed.
    tokens: Tokens = field(default_factory=pack)
    # The head's cells have consecutive positions. They hold `tokens` without gaps from `resumed_at` on.
    cells: int = 0
    resumed_at: int = 0

    @property
    def unread(self) -> int:
        return len(self.hidden) - 1

    @property
    def is_busy(self) -> bool:
        return self.owner is not None and not self.owner.has_ended


class MtpHead:
    """Only the engine's thread may use it. A failure of the head ends its drafts, and no request."""

    def __init__(self, context: HeadContext) -> None:
        self.acceptance = Acceptance()
        self._context = context
        self._has_failed = False
        self._unknown_state = np.zeros((1, context.width), np.float32)
        # Least recently used first.
        self._slots = [_Slot(number, self._unknown_state) for number in range(context.shape.sequences)]
        # Unread tokens wait for the next draft, whose first batch must hold those of every sequence.
        self._max_unread = context.shape.tokens // context.shape.sequences

    def follow(self, sequence: Stream, start: int, count: int, row: int) -> None:
        """The model has computed `count` of the sequence's tokens from `start`, in its batch at `row`."""
        if self._has_failed:
            return
        try:
            if not (slot := self._slot_of(sequence) or self._claim(sequence)):
                return
            if len(slot.tokens) != start:
                self._resume(slot, sequence.tokens, start)
            slot.tokens += sequence.tokens[start : start + count]
            slot.hidden = np.concatenate((slot.hidden, self._context.target_states(row, count)))
            if slot.unread > self._max_unread:
                self._read(slot)
        except WorkerError:
            self._fail()

    def can_draft(self, sequences: Sequence[Stream]) -> bool:
        """It needs the hidden state before each sequence's last token, which a forced token lacks."""
        return not self._has_failed and all(
            (slot := self._slot_of(sequence)) and len(slot.tokens) == len(sequence.tokens) - 1
            for sequence in sequences
        )

    def propose(self, sequences: Sequence[Stream], count: int) -> list[list[int]]:
        """Draft `count` tokens for each, all in the same batches."""
        started = time.perf_counter()
        slots = [slot for sequence in sequences if (slot := self._slot_of(sequence))]
        try:
            drafts = self._draft(slots, [sequence.tokens[-1] for sequence in sequences], count)
        except WorkerError:
            self._fail()
            return [[] for _ in sequences]
        self.acceptance.observe_time((time.perf_counter() - started) / count)
        return drafts

    def _draft(self, slots: list[_Slot], last_tokens: list[int], count: int) -> list[list[int]]:
        context = self._context
        self._make_room(sum(slot.unread + count for slot in slots))
        # llama.cpp gives the head's hidden states in the right rows only if each token of a batch has logits.
        if behind := [slot for slot in slots if slot.unread]:
            for slot in behind:
                self._add_unread(slot, slot.unread)
            context.decode()
        rows = [
            context.add_paired(slot.id, [token], slot.hidden, slot.cells, 1)
            for slot, token in zip(slots, last_tokens, strict=True)
        ]
        drafts: list[list[int]] = [[] for _ in slots]
        for length in range(1, count + 1):
            context.decode()
            for draft, row in zip(drafts, rows, strict=True):
                draft.append(int(context.logits(row).argmax()))
            if length < count:
                rows = [
                    context.add_paired(slot.id, draft[-1:], context.own_state(row), slot.cells + length, 1)
                    for slot, draft, row in zip(slots, drafts, rows, strict=True)
                ]
        # Accepted tokens are read again, with the model's hidden states in place of the head's guesses.
        for slot in slots:
            self._truncate(slot, slot.cells)
        return drafts

    def _slot_of(self, sequence: Stream) -> _Slot | None:
        return next((slot for slot in self._slots if slot.owner is sequence), None)

    def _claim(self, sequence: Stream) -> _Slot | None:
        """Take the idle slot that the sequence continues, or else the least recently used."""
        scope = sequence.scope

        def shared(slot: _Slot) -> int:
            length = common_length(slot.tokens, sequence.tokens) if slot.scope == scope else 0
            return length if 2 * length >= len(slot.tokens) else 0

        if not (slot := max((slot for slot in self._slots if not slot.is_busy), key=shared, default=None)):
            return None
        self._rewind(slot, shared(slot))
        slot.owner, slot.scope = sequence, scope
        self._slots.remove(slot)
        self._slots.append(slot)
        return slot

    def _resume(self, slot: _Slot, tokens: Tokens, start: int) -> None:
        """Go on from `start`, after a hit in the prefix cache, a picture or a preemption."""
        if start < len(slot.tokens):
            self._rewind(slot, start)
            return
        self._read(slot)
        slot.tokens, slot.resumed_at, slot.hidden = tokens[:start], start, self._unknown_state

    def _rewind(self, slot: _Slot, length: int) -> None:
        dropped = len(slot.tokens) - length
        if dropped <= slot.unread:
            slot.hidden = slot.hidden[: len(slot.hidden) - dropped]
        else:
            self._truncate(slot, slot.cells + slot.unread - dropped if length > slot.resumed_at else 0)
            slot.hidden = self._unknown_state
        del slot.tokens[length:]
        slot.resumed_at = min(slot.resumed_at, length)

    def _read(self, slot: _Slot) -> None:
        """Compute the unread tokens into the head's cache."""
        context = self._context
        while count := min(slot.unread, context.shape.tokens):
            self._make_room(count)
            self._add_unread(slot, count)
            context.decode()

    def _add_unread(self, slot: _Slot, count: int) -> None:
        start = len(slot.tokens) - slot.unread
        tokens = slot.tokens[start : start + count]
        self._context.add_paired(slot.id, tokens, slot.hidden[:count], slot.cells, 0)
        slot.cells, slot.hidden = slot.cells + count, slot.hidden[count:]

    def _make_room(self, cells: int) -> None:
        """Idle sequences lose their cells first, and then the longest running ones."""
        free = self._context.cells - sum(slot.cells for slot in self._slots)
        for slot in sorted(self._slots, key=lambda slot: (slot.is_busy, -slot.cells * slot.is_busy)):
            if free >= cells:
                return
            free += slot.cells
            self._truncate(slot, 0)

    def _truncate(self, slot: _Slot, cells: int) -> None:
        if not self._context.truncate(slot.id, cells):
            self._context.truncate(slot.id, cells := 0)
        slot.cells = cells
        if not cells:
            slot.resumed_at = len(slot.tokens) - slot.unread

    def _fail(self) -> None:
        log.exception("The MTP head failed, and drafts no more until the model is loaded again")
        self._has_failed = True
