"""One step of the engine: plan, decode, sample, emit."""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from backends.llama.cache.pool import Slot
from backends.llama.cache.prefixes import Prefixes
from backends.llama.costs import StepCosts
from backends.llama.engine import turn_prefill
from backends.llama.engine.long_prefill import LongPrefill
from backends.llama.engine.planner import TILE, Budget, chunk_size, plan_step
from backends.llama.engine.scheduler import Scheduler
from backends.llama.engine.sequence import Sequence
from backends.llama.engine.speculator import Speculator
from backends.llama.native.context import Context
from backends.llama.pictures import Patch, VisionEncoder
from backends.llama.tokens import Tokens, pack


@dataclass(slots=True)
class _Part:
    """One sequence's share of the batch."""

    sequence: Sequence
    slot: Slot
    tokens: Tokens
    streaming: bool
    scored: bool
    # It catches up in this step, so the next token is sampled.
    samples: bool
    is_long_prefill: bool
    draft: list[int] = field(default_factory=list)
    first_row: int = 0


@dataclass
class ModelRunner:
    context: Context
    scheduler: Scheduler
    prefixes: Prefixes
    costs: StepCosts
    speculator: Speculator | None
    long_prefill: LongPrefill | None
    vision: VisionEncoder | None
    # The most tokens in one step.
    ceiling: int
    counters: Counter[str] = field(default_factory=Counter)
    plan_s: float = 0.0
    decode_s: float = 0.0
    turn: int = 0

    def step(self) -> bool:
        """False when no sequence can move."""
        pool = self.prefixes.pool
        self.turn += 1
        started = time.perf_counter()
        parts = self._plan()
        self.plan_s += time.perf_counter() - started
        if not parts:
            return False
        if not pool.make_room(sum(len(part.tokens) for part in parts)):
            self.scheduler.preempt_one()
            return True
        for part in [part for part in parts if part.tokens[0] < 0]:
            parts.remove(part)
            self._show(part)
        if parts:
            self._compute(parts)
        return True

    def _plan(self) -> list[_Part]:
        active = [pair for pair in self.scheduler.running.items() if not pair[0].job.call.congested]
        if not active:
            return []
        stops = self.prefixes.pool.needs_checkpoints and self.prefixes.reuse
        demands = [sequence.demand(slot, stops) for sequence, slot in active]
        streams = sum(demand.streaming for demand in demands)
        self.prefixes.streams_are_live = streams > 0
        chunk, long_tokens = self.ceiling, 0
        if streams < len(demands):
            seconds = partial(self.costs.seconds, depth=max(len(slot.tokens) for _, slot in active))
            chunk = chunk_size(seconds, streams, self.ceiling)
            pending = min(demands[0].tokens, demands[0].distance)
            if self.long_prefill and len(demands) == 1 and pending > 1.5 * TILE and not demands[0].scored:
                long_tokens = self.long_prefill.size(pending, self.ceiling, seconds)
        budget = Budget(self.ceiling, self.context.shape.outputs, chunk)
        grants = [long_tokens] if long_tokens else plan_step(demands, budget, self.turn)
        parts = []
        for (sequence, slot), demand, count in zip(active, demands, grants, strict=True):
            if count:
                start = len(slot.tokens)
                if sequence.tokens[start] < 0:
                    count = len(sequence.job.layout.patches[start].pseudo_tokens)
                elif (
                    len(active) == 1
                    and TILE <= count == len(sequence.tokens) - start
                    and sequence.may_be_repeated
                ):
                    # A repeat computes only the last token, and a whole tile would round it differently.
                    count -= 1
                tokens, samples = (
                    sequence.tokens[start : start + count],
                    start + count == len(sequence.tokens),
                )
                parts.append(
                    _Part(
                        sequence, slot, tokens, demand.streaming, demand.scored, samples, long_tokens > chunk
                    )
                )
        return parts

    def _show(self, part: _Part) -> None:
        assert self.vision
        layout, start = part.sequence.job.layout, len(part.slot.tokens)
        patch: Patch = layout.patches[start]
        try:
            self.vision.decode(patch, self.context, part.slot.id, layout.position(start))
        except Exception as error:
            self._fail([part], error)
            return
        self.prefixes.pool.extend(part.slot, part.tokens)
        self.scheduler.note_progress(part.sequence, part.slot)

    def _compute(self, parts: list[_Part]) -> None:
        context, pool = self.context, self.prefixes.pool
        size = sum(len(part.tokens) for part in parts)
        depth = sum(len(part.tokens) * len(part.slot.tokens) for part in parts) // size
        if self.speculator and all(part.streaming and part.samples for part in parts):
            size += self._add_drafts(self.speculator, parts, size, depth)
        for part in parts:
            position = part.sequence.job.layout.position(len(part.slot.tokens))
            outputs = len(part.tokens) if part.scored else part.samples + len(part.draft)
            tokens = part.tokens + pack(part.draft) if part.draft else part.tokens
            part.first_row = context.add(part.slot.id, tokens, position, outputs)
        ahead = self._add_expected(int(size * turn_prefill.MAX_SHARE), size) if size >= TILE else []
        started = time.perf_counter()
        try:
            if not (self.long_prefill and parts[0].is_long_prefill):
                context.decode()
            elif not self.long_prefill.decode():
                return
        except Exception as error:
            self._fail(parts, error)
            return
        seconds = time.perf_counter() - started
        self._keep_expected(ahead)
        self.costs.observe(size, depth, seconds)
        self.decode_s += seconds
        self.counters["computed_tokens"] += size
        for part in parts:
            pool.extend(part.slot, part.tokens)
            if not part.streaming:
                self.scheduler.note_progress(part.sequence, part.slot)
            try:
                self._digest(part)
            except Exception as error:
                self._fail([part], error)

    def _add_drafts(self, speculator: Speculator, parts: list[_Part], size: int, depth: int) -> int:
        pool = self.prefixes.pool
        room = min(self.ceiling - size, self.context.shape.outputs - len(parts))
        drafts = speculator.drafts([part.sequence for part in parts], size, depth, room)
        drafted = sum(map(len, drafts))
        if not (drafted and pool.make_room(size + drafted)):
            return 0
        for part, draft in zip(parts, drafts, strict=True):
            part.draft = draft
        return drafted

    def _digest(self, part: _Part) -> None:
        sequence, slot, row = part.sequence, part.slot, part.first_row
        if part.scored:
            for offset, index in enumerate(range(len(slot.tokens) - len(part.tokens), len(slot.tokens))):
                sequence.score(index, self.context.logits(row + offset))
            row += len(part.tokens) - 1
        if not part.samples:
            return
        sequence.advance(self.context.logits(row))
        if part.draft:
            self._verify(part)
        if not sequence.job.is_over:
            sequence.flush()
        if sequence.is_done:
            self._expect_next_turn(sequence, slot)
            self.scheduler.retire(sequence)

    def _expect_next_turn(self, sequence: Sequence, slot: Slot) -> None:
        job = sequence.job
        # Templates drop thinking from earlier turns, so such a chat does not go on from this state.
        if job.bridge and not (job.receipt.reasoning_tokens or self.prefixes.pool.needs_checkpoints):
            expected = sequence.tokens[len(slot.tokens) :] + job.bridge
            if len(slot.tokens) + len(expected) < job.context_size:
                slot.expected = expected

    def prefill_turns(self) -> bool:
        """Use idle time on the turns to come. False when there is nothing to do."""
        if not (slots := self._add_expected(min(TILE, self.ceiling), 0)):
            return False
        if self.long_prefill is None:
            self.context.decode()
        elif not self.long_prefill.decode():
            return False
        self._keep_expected(slots)
        return True

    def _add_expected(self, most: int, size: int) -> list[Slot]:
        """Add to a batch that has `size` tokens."""
        pool = self.prefixes.pool
        slots = turn_prefill.due(pool, min(most, self.ceiling - size, pool.capacity - pool.used - size))
        for slot in slots:
            self.context.add(slot.id, slot.expected, len(slot.tokens), 0)
        return slots

    def _keep_expected(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.prefixes.pool.extend(slot, slot.expected)
            self.counters["ahead_tokens"] += len(slot.expected)
            slot.expected, slot.guessed = pack(), len(slot.expected)

    def _verify(self, part: _Part) -> None:
        """Sample each position as usual, for as long as the draft agrees. So the distribution is exact."""
        sequence, slot, draft = part.sequence, part.slot, part.draft
        start, accepted = len(slot.tokens), 0
        while accepted < len(draft) and start + accepted < len(sequence.tokens):
            if sequence.tokens[start + accepted] != draft[accepted]:
                break
            accepted += 1
            if start + accepted == len(sequence.tokens) and not sequence.is_done:
                sequence.advance(self.context.logits(part.first_row + accepted))
        if accepted < len(draft):
            self.context.truncate(slot.id, sequence.job.layout.position(start + accepted))
        if accepted:
            self.prefixes.pool.extend(slot, pack(draft[:accepted]))
        assert self.speculator
        self.speculator.note(len(draft), accepted)
        sequence.job.receipt.drafted_tokens += len(draft)
        sequence.job.receipt.accepted_draft_tokens += accepted
        self.counters.update(drafted_tokens=len(draft), accepted_draft_tokens=accepted)

    def _fail(self, parts: list[_Part], error: Exception) -> None:
        """What their cells hold is in doubt, so nothing of them is kept. The engine sweeps their siblings."""
        for part in parts:
            part.sequence.job.fail(error)
            self.scheduler.retire(part.sequence, keep=False)
