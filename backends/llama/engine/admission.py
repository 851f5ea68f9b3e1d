"""Decides whether a waiting sequence may start, and gives it a slot that holds its longest cached prefix.

Prefix caching covers prompts in flight too: a sequence waits for a running one that is about to compute
the same prefix, and then shares its cells.
"""

from backends.llama.cache.match import Query
from backends.llama.cache.pool import Slot
from backends.llama.cache.prefix_cache import PrefixCache
from backends.llama.cache.tree import PrefixTree
from backends.llama.engine.sequence import Sequence

# Waiting for another sequence's prefix costs a step, so it must save at least this many tokens.
MIN_SHARED_TOKENS = 8
# Beside others, a sequence starts only if it could grow this much. Otherwise it would soon be preempted.
HEADROOM_TOKENS = 32
# A chat's next turn often rewrites the last few tokens of this turn's prompt.
TURN_OPENING_TOKENS = 8
# A checkpoint at a user's message costs a step and a copy, so it must save at least this many tokens.
MIN_TURN_TOKENS = 32


class Admission:
    """A part of the scheduler. `running` is the scheduler's, and `try_start` adds to it."""

    def __init__(
        self, cache: PrefixCache, running: dict[Sequence, Slot], n_seq_max: int, parallel: int
    ) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._running = running
        self._max_running = n_seq_max
        # The extra sequences of requests with n > 1 leave ids for the first sequences of other requests.
        self._max_extra = max(1, self._max_running - min(parallel, self._max_running // 2))
        # The prompts of the running sequences that are still in prefill.
        self._prefilling: PrefixTree[Sequence] = PrefixTree()

    @property
    def is_full(self) -> bool:
        return len(self._running) == self._max_running

    def is_ready(self, sequence: Sequence) -> bool:
        """False while it waits for its client, the disk, another sequence's prefill or a sequence id."""
        if sequence.job.call.congested or sequence.search.is_reading:
            return False
        if leader := sequence.leader:
            if self._will_compute(leader, sequence.awaited_length):
                return False
            sequence.leader = None
        if sequence.index == 0:
            return True
        # The sequences of a client that has stopped reading do not count: they are preempted if ids run out.
        extra = sum(1 for other in self._running if other.index and not other.job.call.congested)
        return not sequence.job.is_scoring and extra < self._max_extra

    def free_cells(self) -> int:
        """The KV cells left once every running sequence has caught up. Those of idle slots count as free."""
        owed = sum(len(sequence.tokens) - len(slot.tokens) for sequence, slot in self._running.items())
        return self._pool.capacity - self._pool.held_by(list(self._running.values())) - owed

    def try_start(self, sequence: Sequence, free_cells: int) -> bool:
        """Start the sequence, or have it wait for its prefix. Returns false if too few cells are free."""
        if self._running and not self._pool.holds_windows(map(_extent, (*self._running, sequence))):
            return False
        query, cache = sequence.query(), self._cache
        match = cache.find(query, sequence.search, free_cells)
        if match is None or self._wait_for_leader(sequence, query, match.length):
            return True
        if self._running:
            # A prefix costs nothing only if its cells are those of a running sequence.
            busy = list(self._running.values())
            holder = match.holder
            idle_cells = self._pool.held_by([*busy, holder]) - self._pool.held_by(busy) if holder else 0
            unused = len(holder.tokens) - match.length if holder else 0
            needed = len(sequence.tokens) - match.length + max(0, idle_cells - unused)
            if needed + min(sequence.remaining_tokens, HEADROOM_TOKENS) > free_cells:
                return False
        # Tokens that were prefilled ahead of this turn do not count as cached.
        known = len(match.holder.tokens) - match.holder.ahead_tokens if match.holder else 0
        self._running[sequence] = slot = cache.open(query, match)
        if not sequence.job.started_at:
            report = cache.report(query, sequence.search, len(slot.tokens))
            sequence.job.start(min(known, len(slot.tokens)), report)
        if cache.reuse and not sequence.has_sampled:
            self._prefilling.put(sequence, query.scope, sequence.job.prompt)
            if self._pool.needs_checkpoints:
                _plan_checkpoints(sequence, len(slot.tokens))
        return True

    def note_prefill(self, sequence: Sequence, slot: Slot) -> None:
        """Call this when a sequence has computed a chunk of its prompt."""
        done = len(slot.tokens)
        if done in sequence.breakpoints and self._pool.needs_checkpoints:
            self._cache.checkpoint(slot, is_lasting=done not in sequence.passing_breakpoints)
        if done >= len(sequence.job.prompt):
            self._prefilling.discard(sequence)
            sequence.breakpoints.clear()

    def forget(self, sequence: Sequence) -> None:
        """Call this when a sequence stops running."""
        self._prefilling.discard(sequence)

    def _will_compute(self, leader: Sequence, length: int) -> bool:
        slot = self._running.get(leader)
        return slot is not None and len(slot.tokens) < length and not leader.job.call.congested

    def _wait_for_leader(self, sequence: Sequence, query: Query, cached: int) -> bool:
        """Wait for any sequence that is about to compute more of this prompt than is cached."""
        for leader, shared in self._prefilling.matches(query.scope, query.tokens):
            length = query.layout.boundary(min(shared, query.limit))
            if length < cached + MIN_SHARED_TOKENS:
                break
            if self._will_compute(leader, length):
                sequence.leader, sequence.awaited_length = leader, length
                leader.breakpoints.add(length)
                return True
        return False


def _extent(sequence: Sequence) -> tuple[int, bool]:
    length = len(sequence.tokens) + min(sequence.remaining_tokens, HEADROOM_TOKENS)
    return length, bool(sequence.job.layout.image_chunks)


def _plan_checkpoints(sequence: Sequence, done: int) -> None:
    """Mark where later prompts may part from this one.

    Another chat parts at the first user message, and an edit at the last. The next turn, or a repeat, parts
    near the end. Wherever this prompt left an earlier one, a third may do so too.
    """
    job, end = sequence.job, len(sequence.job.prompt)
    turns = [turn.start for turn in job.user_turns[:1] + job.user_turns[-1:]]
    lasting = {start for start in turns if start >= done + MIN_TURN_TOKENS}
    if sequence.search.nearest < end - 1:
        lasting.add(sequence.search.nearest)
    # Once the user speaks again, a template that drops the thinking rewrites all that follows the question.
    opening = end - TURN_OPENING_TOKENS
    if opening - job.question_end < MIN_TURN_TOKENS:
        lasting.add(opening)

    def ahead(lengths: set[int]) -> set[int]:
        return {each for each in map(job.layout.boundary, lengths) if done + MIN_SHARED_TOKENS <= each < end}

    sequence.passing_breakpoints = ahead({opening, end - 1}) - ahead(lasting) - sequence.breakpoints
    sequence.breakpoints |= ahead(lasting) | sequence.passing_breakpoints
