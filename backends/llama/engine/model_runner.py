"""Runs a given batch through llama.cpp, and samples each sequence's next tokens from the logits."""

import time

from backends.llama.cache.pool import Slot
from backends.llama.engine.batch import Batch, Chunk, Output
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.engine.speculation.mtp_head import MtpHead
from backends.llama.native.context import Context
from backends.llama.pictures import VisionEncoder
from backends.llama.tokens import pack


class ModelRunner:
    """It reads the slots of a batch and leaves them unchanged: the scheduler records what was computed."""

    def __init__(
        self,
        context: Context,
        vision: VisionEncoder | None,
        long_prefill: LongPrefill | None,
        head: MtpHead | None,
    ) -> None:
        self._context = context
        self._vision = vision
        self._long_prefill = long_prefill
        self._head = head

    @property
    def beats(self) -> int:
        """Rises during a step that may take longer than the stall watchdog waits."""
        return sum(part.beats for part in (self._vision, self._long_prefill) if part)

    def execute(self, batch: Batch) -> Output:
        """A failure to decode or sample is reported in the output, for just the chunks that it affects."""
        output = Output()
        self._context.set_adapters(batch.lora)
        for chunk in batch.images:
            try:
                self._decode_image(chunk)
            except Exception as error:
                output.errors[chunk] = error
        if not batch.chunks:
            return output
        rows = [self._add(chunk) for chunk in batch.chunks]
        self._add_next_turns(batch.next_turns)
        started = time.perf_counter()
        try:
            output.was_interrupted = not self._decode(batch.is_interruptible)
        except Exception as error:
            output.errors.update(dict.fromkeys(batch.chunks, error))
            return output
        if output.was_interrupted:
            return output
        output.decode_s = time.perf_counter() - started
        for chunk, row in zip(batch.chunks, rows, strict=True):
            try:
                self._sample(chunk, row)
                if chunk.draft:
                    output.accepted[chunk] = self._verify_draft(chunk, row)
            except Exception as error:
                output.errors[chunk] = error
        if self._head:
            _feed_head(self._head, batch, output)
        return output

    def prefill_next_turns(self, slots: list[Slot]) -> bool:
        """Compute the start of these idle chats' next turns. Returns false if it was interrupted."""
        self._context.set_adapters(None)
        self._add_next_turns(slots)
        return self._decode(is_interruptible=True)

    def reset(self) -> None:
        """Discard a batch that an exception left half built."""
        self._context.clear_batch()

    def _decode_image(self, chunk: Chunk) -> None:
        assert self._vision
        layout, start = chunk.sequence.job.layout, len(chunk.slot.tokens)
        self._vision.decode(layout.image_chunks[start], self._context, chunk.slot.id, layout.position(start))

    def _add(self, chunk: Chunk) -> int:
        """Add the chunk to llama.cpp's batch, and return its first row of logits."""
        position = chunk.sequence.job.layout.position(len(chunk.slot.tokens))
        outputs = len(chunk.tokens) if chunk.prompt_logprobs else chunk.samples + len(chunk.draft)
        tokens = chunk.tokens + pack(chunk.draft) if chunk.draft else chunk.tokens
        return self._context.add(chunk.slot.id, tokens, position, outputs)

    def _add_next_turns(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._context.add(slot.id, slot.next_turn, len(slot.tokens), 0)

    def _decode(self, is_interruptible: bool) -> bool:
        if is_interruptible and self._long_prefill:
            return self._long_prefill.decode()
        self._context.decode()
        return True

    def _sample(self, chunk: Chunk, row: int) -> None:
        if chunk.prompt_logprobs:
            start = len(chunk.slot.tokens)
            for offset in range(len(chunk.tokens)):
                chunk.sequence.score(start + offset, self._context.logits(row + offset))
            row += len(chunk.tokens) - 1
        if chunk.samples:
            chunk.sequence.advance(self._context.logits(row))

    def _verify_draft(self, chunk: Chunk, row: int) -> int:
        """The verification step of speculative decoding. Returns the number of accepted draft tokens.

        Each position is sampled as usual for as long as the draft agrees, so the distribution is exact.
        """
        sequence, draft = chunk.sequence, chunk.draft
        start, accepted = len(chunk.slot.tokens) + len(chunk.tokens), 0
        while accepted < len(draft) and start + accepted < len(sequence.tokens):
            if sequence.tokens[start + accepted] != draft[accepted]:
                break
            accepted += 1
            if start + accepted == len(sequence.tokens) and not sequence.is_done:
                sequence.advance(self._context.logits(row + accepted))
        if accepted < len(draft):
            self._context.roll_back(chunk.slot.id, sequence.job.layout.position(start + accepted))
        return accepted


def _feed_head(head: MtpHead, batch: Batch, output: Output) -> None:
    row = 0
    for chunk in batch.chunks:
        if chunk not in output.errors:
            count = len(chunk.tokens) + output.accepted.get(chunk, 0)
            head.follow(chunk.sequence, len(chunk.slot.tokens), count, row)
        row += len(chunk.tokens) + len(chunk.draft)
