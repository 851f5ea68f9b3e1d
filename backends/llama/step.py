"""One step of the engine: plan, decode, sample, emit."""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from backends.llama import lookahead
from backends.llama.cache.pool import Slot
from backends.llama.cache.prefixes import Prefixes
from backends.llama.choice import Choice
from backends.llama.costs import StepCosts
from backends.llama.native.context import Context
from backends.llama.pacing import Pacer
from backends.llama.pictures import Eyes, Patch
from backends.llama.planner import TILE, Budget, chunk_size, plan_step
from backends.llama.scheduler import Scheduler
from backends.llama.speculation.speculator import Speculator
from backends.llama.sprint import Sprints
from backends.llama.tokens import Tokens, pack


@dataclass(slots=True)
class _Part:
    """One sequence's share of the batch."""

    choice: Choice
    slot: Slot
    tokens: Tokens
    streaming: bool
    scored: bool
    # It catches up in this step, so the next token is sampled.
    samples: bool
    is_sprint: bool
    draft: list[int] = field(default_factory=list)
    first_row: int = 0


@dataclass
class Stepper:
    context: Context
    scheduler: Scheduler
    prefixes: Prefixes
    costs: StepCosts
    speculator: Speculator | None
    sprints: Sprints | None
    eyes: Eyes | None
    # The most tokens in one step.
    ceiling: int
    pacer: Pacer = field(default_factory=Pacer)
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
            self.scheduler.park_one()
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
        demands = [choice.demand(slot, stops) for choice, slot in active]
        streams = sum(demand.streaming for demand in demands)
        self.prefixes.streams_are_live = streams > 0
        chunk, sprint = self.ceiling, 0
        if streams < len(demands):
            seconds = partial(self.costs.seconds, depth=max(len(slot.tokens) for _, slot in active))
            chunk = chunk_size(seconds, streams, self.ceiling)
            pending = min(demands[0].tokens, demands[0].distance)
            if self.sprints and len(demands) == 1 and pending > 1.5 * TILE and not demands[0].scored:
                sprint = self.sprints.size(pending, self.ceiling, seconds)
        budget = Budget(self.ceiling, self.context.shape.outputs, chunk)
        grants = [sprint] if sprint else plan_step(demands, budget, self.turn)
        parts = []
        for (choice, slot), demand, count in zip(active, demands, grants, strict=True):
            if count:
                start = len(slot.tokens)
                if choice.tokens[start] < 0:
                    count = len(choice.job.layout.patches[start].pseudo_tokens)
                elif (
                    len(active) == 1
                    and TILE <= count == len(choice.tokens) - start
                    and choice.may_be_repeated
                ):
                    # A repeat computes only the last token, and a whole tile would round it differently.
                    count -= 1
                tokens, samples = choice.tokens[start : start + count], start + count == len(choice.tokens)
                parts.append(
                    _Part(choice, slot, tokens, demand.streaming, demand.scored, samples, sprint > chunk)
                )
        return parts

    def _show(self, part: _Part) -> None:
        assert self.eyes
        layout, start = part.choice.job.layout, len(part.slot.tokens)
        patch: Patch = layout.patches[start]
        try:
            self.eyes.decode(patch, self.context, part.slot.id, layout.position(start))
        except Exception as error:
            self._fail([part], error)
            return
        self.prefixes.pool.extend(part.slot, part.tokens)
        self.scheduler.note_progress(part.choice, part.slot)

    def _compute(self, parts: list[_Part]) -> None:
        context, pool = self.context, self.prefixes.pool
        size = sum(len(part.tokens) for part in parts)
        depth = sum(len(part.tokens) * len(part.slot.tokens) for part in parts) // size
        if self.speculator and all(part.streaming and part.samples for part in parts):
            size += self._add_drafts(self.speculator, parts, size, depth)
        for part in parts:
            position = part.choice.job.layout.position(len(part.slot.tokens))
            outputs = len(part.tokens) if part.scored else part.samples + len(part.draft)
            tokens = part.tokens + pack(part.draft) if part.draft else part.tokens
            part.first_row = context.add(part.slot.id, tokens, position, outputs)
        ahead = self._add_expected(int(size * lookahead.MAX_SHARE), size) if size >= TILE else []
        started = time.perf_counter()
        try:
            if not (self.sprints and parts[0].is_sprint):
                context.decode()
            elif not self.sprints.decode():
                return
        except Exception as error:
            self._fail(parts, error)
            return
        seconds = time.perf_counter() - started
        self._keep_expected(ahead)
        self.costs.observe(size, depth, seconds)
        self.decode_s += seconds
        self.counters["computed_tokens"] += size
        sends = self.pacer.is_due(len(parts), parts[0].choice.job.call.completion_tokens)
        for part in parts:
            pool.extend(part.slot, part.tokens)
            if not part.streaming:
                self.scheduler.note_progress(part.choice, part.slot)
            try:
                self._digest(part, sends)
            except Exception as error:
                self._fail([part], error)

    def _add_drafts(self, speculator: Speculator, parts: list[_Part], size: int, depth: int) -> int:
        pool = self.prefixes.pool
        room = min(self.ceiling - size, self.context.shape.outputs - len(parts))
        drafts = speculator.drafts([part.choice for part in parts], size, depth, room)
        drafted = sum(map(len, drafts))
        if not (drafted and pool.make_room(size + drafted)):
            return 0
        for part, draft in zip(parts, drafts, strict=True):
            part.draft = draft
        return drafted

    def _digest(self, part: _Part, sends: bool) -> None:
        choice, slot, row = part.choice, part.slot, part.first_row
        if part.scored:
            for offset, index in enumerate(range(len(slot.tokens) - len(part.tokens), len(slot.tokens))):
                choice.score(index, self.context.logits(row + offset))
            row += len(part.tokens) - 1
        if not part.samples:
            return
        choice.advance(self.context.logits(row))
        if part.draft:
            self._verify(part)
        if (sends or choice.must_send) and not choice.job.is_over:
            choice.flush()
        if choice.is_done:
            self._expect_next_turn(choice, slot)
            self.scheduler.retire(choice)

    def _expect_next_turn(self, choice: Choice, slot: Slot) -> None:
        job = choice.job
        # Templates drop thinking from earlier turns, so such a chat does not go on from this state.
        if job.bridge and not (job.receipt.reasoning_tokens or self.prefixes.pool.needs_checkpoints):
            expected = choice.tokens[len(slot.tokens) :] + job.bridge
            if len(slot.tokens) + len(expected) < job.context_size:
                slot.expected = expected

    def look_ahead(self) -> bool:
        """Use idle time on the turns to come. False when there is nothing to do."""
        if not (slots := self._add_expected(min(TILE, self.ceiling), 0)):
            return False
        if self.sprints is None:
            self.context.decode()
        elif not self.sprints.decode():
            return False
        self._keep_expected(slots)
        return True

    def _add_expected(self, most: int, size: int) -> list[Slot]:
        """Add to a batch that has `size` tokens."""
        pool = self.prefixes.pool
        slots = lookahead.due(pool, min(most, self.ceiling - size, pool.capacity - pool.used - size))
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
        choice, slot, draft = part.choice, part.slot, part.draft
        start, accepted = len(slot.tokens), 0
        while accepted < len(draft) and start + accepted < len(choice.tokens):
            if choice.tokens[start + accepted] != draft[accepted]:
                break
            accepted += 1
            if start + accepted == len(choice.tokens) and not choice.is_done:
                choice.advance(self.context.logits(part.first_row + accepted))
        if accepted < len(draft):
            self.context.truncate(slot.id, choice.job.layout.position(start + accepted))
        if accepted:
            self.prefixes.pool.extend(slot, pack(draft[:accepted]))
        assert self.speculator
        self.speculator.note(len(draft), accepted)
        choice.job.receipt.drafted_tokens += len(draft)
        choice.job.receipt.accepted_draft_tokens += accepted
        self.counters.update(drafted_tokens=len(draft), accepted_draft_tokens=accepted)

    def _fail(self, parts: list[_Part], error: Exception) -> None:
        """What their cells hold is in doubt, so nothing of them is kept. The engine sweeps their siblings."""
        for part in parts:
            part.choice.job.fail(error)
            self.scheduler.retire(part.choice, keep=False)
