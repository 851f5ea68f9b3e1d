"""Decides which sequences hold a place in the KV pool: admission, sharing in flight, and preemption."""

import time

from backends.llama.cache.match import Query
from backends.llama.cache.pool import Slot
from backends.llama.cache.prefixes import Prefixes, Search
from backends.llama.cache.tree import PrefixTree
from backends.llama.engine.sequence import Sequence

# Waiting for another sequence's prefix costs a step, so it must save at least this many tokens.
MIN_SHARED_TOKENS = 8
# Beside others, a sequence starts only if it could grow this much. Else it would soon be preempted.
HEADROOM_TOKENS = 32
# Smaller requests may pass one that waits for room, until it has waited this long.
OVERTAKE_S = 2.0
# A chat's next turn often rewrites the last few tokens of this turn's prompt.
TURN_OPENING_TOKENS = 8
# Ids that running sequences leave for checkpoints, on a model that needs them.
CHECKPOINT_IDS = 2


class Scheduler:
    """Only the engine's thread may use it."""

    def __init__(self, prefixes: Prefixes, n_seq_max: int, parallel: int) -> None:
        self.waiting: list[Sequence] = []
        # Oldest first.
        self.running: dict[Sequence, Slot] = {}
        self.preemptions = 0
        self._prefixes = prefixes
        self._pool = prefixes.pool
        self._max_running = max(parallel, n_seq_max - CHECKPOINT_IDS * self._pool.needs_checkpoints)
        # A request's further choices leave ids for the first choices of others.
        self._max_further = max(1, self._max_running - min(parallel, self._max_running // 2))
        # The prompts that running sequences are still reading.
        self._promised: PrefixTree[Sequence] = PrefixTree()

    @property
    def awaits_disk(self) -> bool:
        return any(sequence.search.read is not None for sequence in self.waiting)

    def sweep(self) -> None:
        """Let go of the requests that were cancelled or have failed."""
        self.waiting = [sequence for sequence in self.waiting if not sequence.job.is_over]
        for sequence in [sequence for sequence in self.running if sequence.job.is_over]:
            self.retire(sequence)

    def admit(self) -> None:
        room: int | None = None
        for sequence in list(self.waiting):
            if not self._is_ready(sequence):
                continue
            if len(self.running) == self._max_running and not self._preempt_congested():
                return
            room = self._room() if room is None else room
            fits = self._try(sequence, room)
            while not fits and self._preempt_congested():
                fits = self._try(sequence, room := self._room())
            if sequence in self.running:
                room = None
            elif not fits and time.perf_counter() > sequence.job.arrived_at + OVERTAKE_S:
                return

    def note_progress(self, sequence: Sequence, slot: Slot) -> None:
        """Call when a sequence has computed part of its prompt."""
        done = len(slot.tokens)
        if done in sequence.marks and self._pool.needs_checkpoints:
            self._prefixes.checkpoint(slot)
        if done >= len(sequence.job.prompt):
            self._promised.discard(sequence)
            sequence.marks.clear()

    def retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        self._promised.discard(sequence)
        slot = self.running.pop(sequence)
        if keep:
            self._prefixes.retire(slot)
        else:
            self._pool.drop(slot)

    def preempt_one(self) -> None:
        """Free cells for the others: those of a client that has stopped reading, or else the newest."""
        if not self._preempt_congested():
            self._preempt(max(reversed(self.running), key=lambda sequence: sequence.job.arrived_at))

    def _preempt_congested(self) -> bool:
        stuck = next((sequence for sequence in self.running if sequence.job.call.congested), None)
        if stuck:
            self._preempt(stuck)
        return stuck is not None

    def _preempt(self, sequence: Sequence) -> None:
        self.retire(sequence)
        sequence.search = Search()
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def _is_ready(self, sequence: Sequence) -> bool:
        if sequence.job.call.congested or sequence.search.is_reading:
            return False
        if leader := sequence.leader:
            if self._will_compute(leader, sequence.awaited_length):
                return False
            sequence.leader = None
        if sequence.index == 0:
            return True
        # Those of a client that has stopped reading do not count: they are preempted if ids run out.
        further = sum(1 for other in self.running if other.index and not other.job.call.congested)
        return not sequence.job.is_scoring and further < self._max_further

    def _will_compute(self, leader: Sequence, length: int) -> bool:
        slot = self.running.get(leader)
        return slot is not None and len(slot.tokens) < length and not leader.job.call.congested

    def _room(self) -> int:
        """The cells left once every running sequence has caught up, counting idle ones as free."""
        owed = sum(len(sequence.tokens) - len(slot.tokens) for sequence, slot in self.running.items())
        return self._pool.capacity - self._pool.held_by(list(self.running.values())) - owed

    def _try(self, sequence: Sequence, room: int) -> bool:
        """Start it, or have it wait for its prefix. False if it is room that it lacks."""
        query, prefixes = sequence.query(), self._prefixes
        match = prefixes.find(query, sequence.search, room)
        if match is None or self._follow(sequence, query, match.length):
            return True
        if self.running:
            # A prefix costs nothing only if its cells are those of a running sequence.
            busy = list(self.running.values())
            holder = match.holder
            idle_cells = self._pool.held_by([*busy, holder]) - self._pool.held_by(busy) if holder else 0
            unused = len(holder.tokens) - match.length if holder else 0
            needed = len(sequence.tokens) - match.length + max(0, idle_cells - unused)
            if needed + min(sequence.room, HEADROOM_TOKENS) > room:
                return False
        self.waiting.remove(sequence)
        # Tokens that were computed ahead for this turn do not count as cached.
        known = len(match.holder.tokens) - match.holder.guessed if match.holder else 0
        self.running[sequence] = slot = prefixes.open(query, match)
        if not sequence.job.started_at:
            report = prefixes.report(query, sequence.search, len(slot.tokens))
            sequence.job.start(min(known, len(slot.tokens)), report)
        if prefixes.reuse and not sequence.has_answered:
            self._promised.put(sequence, query.scope, sequence.job.prompt)
            if self._pool.needs_checkpoints:
                sequence.marks |= self._checkpoints(sequence, len(slot.tokens))
        return True

    def _follow(self, sequence: Sequence, query: Query, cached: int) -> bool:
        """Wait for a sequence that is about to compute more of this prompt than is cached."""
        for leader, shared in self._promised.matches(query.scope, query.tokens):
            length = query.layout.boundary(min(shared, query.limit))
            if length < cached + MIN_SHARED_TOKENS:
                break
            if self._will_compute(leader, length):
                sequence.leader, sequence.awaited_length = leader, length
                leader.marks.add(length)
                return True
        return False

    def _checkpoints(self, sequence: Sequence, done: int) -> set[int]:
        """Where later prompts may part from this one: near its end, and where it left an earlier one."""
        end = len(sequence.job.prompt)
        lengths = map(
            sequence.job.layout.boundary, (sequence.search.nearest, end - TURN_OPENING_TOKENS, end - 1)
        )
        return {length for length in lengths if done + MIN_SHARED_TOKENS <= length < end}
