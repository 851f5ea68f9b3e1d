"""The prefix cache: finds a prompt's longest cached prefix, and moves state to and from the host cache."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from backends.llama.cache.checkpoints import thinned, total_bytes
from backends.llama.cache.disk import Entry, Mark, Saved
from backends.llama.cache.host_cache import HostCache
from backends.llama.cache.match import Match, Query, explain
from backends.llama.cache.pool import Pool, Slot
from backends.llama.costs import StepCosts
from backends.llama.native.context import Context, State
from backends.llama.pictures import Layout
from backends.protocol import worker_pb2 as pb
from backends.sequences import SAVED_CHATS

# Fewer new tokens than this are not worth a copy of a sequence's whole state.
MIN_SAVED_TOKENS = 32
# While other work waits, a sequence is saved again only once it has grown by this share.
MIN_GROWTH = 0.1
# The longest that a copy may hold up live streams, beyond the time of a few of their steps.
MAX_STALL_S = 0.1
# A busy engine saves a finished sequence once it is this old, in at most this share of its time.
SAVE_AFTER_S, SAVE_SHARE = 5.0, 0.01
# With a kernel whose attention reads the whole pool, idle cells slow every step, so only this many stay.
DENSE_IDLE_CELLS = 512
# A read that takes this much longer than computing would is given up.
READ_GRACE_S = 2.0
# The checkpoints of the pool's sequences may take this share of the RAM tier, and this much without one.
CHECKPOINT_SHARE, MIN_CHECKPOINT_BYTES = 0.5, 16 << 20
# A copy's checkpoints stop at this share of a tier, which leaves room for copies that are being replaced.
SAVED_SHARE = 1 / (1.5 * SAVED_CHATS)
# With checkpoints, the pool has so few ids that chats are evicted in mid-use. Saving one may then hold up
# live streams for this share of the time that computing it again would take.
EVICTION_STALL_SHARE = 0.25


@dataclass(slots=True)
class PrefixSearch:
    """The state of one sequence's search for a cached prefix, which may take several steps."""

    source: str = "pool"
    obstacle: str = ""
    nearest: int = 0
    diverges: bool = False
    entry: Entry | None = None
    read: Future[Saved | None] | None = None
    deadline: float = 0.0
    # The host cache has been tried.
    settled: bool = False

    def note(self, match: Match[Slot] | Match[Entry]) -> None:
        if match.nearest > self.nearest:
            self.nearest, self.diverges = match.nearest, match.diverges

    @property
    def is_reading(self) -> bool:
        return self.read is not None and not self.read.done() and time.monotonic() < self.deadline


class PrefixCache:
    """Only the engine's thread may use it."""

    def __init__(
        self,
        context: Context,
        costs: StepCosts,
        host_cache: HostCache | None,
        *,
        can_roll_back: bool,
        reuse: bool,
    ):
        share = int(host_cache.ram_bytes * CHECKPOINT_SHARE) if host_cache else 0
        self.pool = Pool(context, can_roll_back, self._save_evicted, max(share, MIN_CHECKPOINT_BYTES))
        self.reuse = reuse
        self.host_cache = host_cache
        # Called from another thread when a read ends.
        self.on_read: Callable[[], object] = lambda: None
        self.streams_are_live = False
        self._context = context
        self._costs = costs
        self._can_roll_back = can_roll_back
        self._copy_bytes_per_s = 2e9
        self._unsaved: dict[Slot, float] = {}
        self._next_save_at = 0.0

    def find(self, query: Query, search: PrefixSearch, free_cells: int) -> Match[Slot] | None:
        """Return the longest usable prefix in the pool, or None while a read from the disk is under way.

        A longer prefix is first restored from the host cache, if it fits and that is faster than prefill.
        """
        if not self.reuse:
            return Match()
        search.note(match := self.pool.match(query))
        if self.host_cache is None or search.settled:
            return match
        saved = self.host_cache.match(query)
        entry, gain = saved.holder, saved.length - match.length
        search.note(saved)
        if search.entry and search.entry.path is None and entry is not search.entry:
            search.obstacle = "its saved copy was damaged or has been removed"
        if entry is None or gain <= 0:
            return match
        compute_s = self._costs.prompt_seconds(gain, saved.length)
        state = entry.saved
        rate = (
            self._copy_bytes_per_s
            if state is not None
            else min(self._copy_bytes_per_s, self.host_cache.disk_bytes_per_s)
        )
        source = "disk" if state is None else "ram"
        if entry.total_bytes / rate > compute_s:
            search.obstacle = "computing the rest is quicker than restoring it"
            return match
        if len(entry.tokens) > free_cells:
            search.obstacle = "the KV pool has no room to restore it"
            return match
        if state is None:
            if search.read is None or search.entry is not entry:
                search.entry, search.read = entry, self.host_cache.fetch(entry)
                search.deadline = time.monotonic() + compute_s + READ_GRACE_S
                search.read.add_done_callback(lambda _: self.on_read())
            if search.is_reading:
                return None
            state = search.read.result() if search.read.done() else None
        search.settled, search.read = True, None
        self.host_cache.touch(entry)
        if state is not None and self.pool.restore(entry, *state):
            search.source = source
        else:
            search.obstacle = "its saved copy could not be read"
        return self.pool.match(query)

    def open(self, query: Query, match: Match[Slot]) -> Slot:
        slot = self.pool.open(query, match)
        self._unsaved.pop(slot, None)
        self._reserve_ram()
        if not self._context.reads_own_cells:
            self._move_idle_out()
        return slot

    def _move_idle_out(self) -> None:
        """Idle cells slow a GPU far less than computing them again would, so it keeps what has no copy."""
        untried = list(self.pool.idle)
        while untried and self.pool.idle_cells > DENSE_IDLE_CELLS:
            untried.remove(slot := self.pool.victim(untried, self.pool.held_by))
            if self._context.model.uses_gpu:
                self._save_evicted(slot)
                if not self._has_copy(slot):
                    continue
            self.pool.evict(slot)

    def _has_copy(self, slot: Slot) -> bool:
        length = len(slot.tokens)
        query = Query(slot.scope, slot.tokens, Layout({}), length)
        saved = self.host_cache.match(query).length if self.host_cache else 0
        return length - saved < max(MIN_SAVED_TOKENS, MIN_GROWTH * length)

    def report(self, query: Query, search: PrefixSearch, reused: int) -> pb.CacheReport:
        if not self.reuse:
            return pb.CacheReport(source="none", reason="the prefix cache is switched off")
        if query.limit < len(query.tokens) - 1:
            obstacle = "the prompt's log probabilities need every token computed"
        elif search.obstacle:
            obstacle = search.obstacle
        elif self.pool.needs_checkpoints:
            obstacle = "this model's state cannot go back to that token"
        else:
            obstacle = "it was evicted while this request waited"
        return explain(query, search.source, reused, search.nearest, search.diverges, obstacle)

    def release(self, slot: Slot) -> None:
        """Keep what a sequence has computed, now that it has ended or been preempted."""
        if not (self.reuse and slot.tokens):
            self.pool.drop(slot)
            return
        self.pool.release(slot)
        if self.host_cache and len(slot.tokens) >= MIN_SAVED_TOKENS:
            self._unsaved[slot] = time.monotonic()

    def checkpoint(self, slot: Slot, is_lasting: bool) -> None:
        self.pool.checkpoint(slot, is_lasting)
        self._reserve_ram()

    def _reserve_ram(self) -> None:
        if self.host_cache and self.pool.needs_checkpoints:
            self.host_cache.reserve(self.pool.checkpoint_bytes)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save_next(self) -> None:
        self._save(next(iter(self._unsaved)))

    def save_if_overdue(self) -> None:
        """Save a finished sequence now and then, so that a crash under load does not lose them all."""
        now = time.monotonic()
        if now > self._next_save_at and now > next(iter(self._unsaved.values())) + SAVE_AFTER_S:
            self.save_next()
            self._next_save_at = now + (time.monotonic() - now) / SAVE_SHARE

    def close(self) -> None:
        if self.host_cache:
            self.streams_are_live = False
            self.host_cache.engine_is_idle.set()
            for slot in list(self.pool.idle):
                self._save(slot, growth=0)
            self.host_cache.flush()

    def _save_evicted(self, slot: Slot) -> None:
        if self.pool.needs_checkpoints:
            length = len(slot.tokens)
            self._save(slot, 0, EVICTION_STALL_SHARE * self._costs.prompt_seconds(length, length))
        else:
            self._save(slot)

    def _save(self, slot: Slot, growth: float = MIN_GROWTH, stall_s: float = 0.0) -> None:
        self._unsaved.pop(slot, None)
        length = len(slot.tokens)
        if self.host_cache is None or length < MIN_SAVED_TOKENS:
            return
        saved = self.host_cache.match_existing(Query(slot.scope, slot.tokens, Layout({}), length))
        if length - saved.length < max(MIN_SAVED_TOKENS, growth * length):
            if saved.holder:
                self.host_cache.touch(saved.holder)
            return
        size = self._context.state_bytes(slot.id)
        stall_s = max(stall_s, MAX_STALL_S + 4 * self._costs.seconds(1, length))
        if self.streams_are_live and size / self._copy_bytes_per_s > stall_s:
            return
        started = time.perf_counter()
        if (buffer := self.host_cache.buffer(size)) is not None and self._context.save(slot.id, buffer):
            self._copy_bytes_per_s = max(size / (time.perf_counter() - started), self._copy_bytes_per_s * 0.9)
            self.host_cache.put(self._entry(slot, buffer, self.host_cache.cap_bytes))

    def _entry(self, slot: Slot, state: State, cap_bytes: int) -> Entry:
        """It keeps as many checkpoints as leave room for several such copies, and at least one that fits."""
        kept = thinned(slot.checkpoints, int(cap_bytes * SAVED_SHARE) - len(state))
        if len(state) + total_bytes(kept) >= cap_bytes:
            kept = ()
        return Entry(
            slot.scope,
            slot.tokens[:],
            self._earliest(len(slot.tokens)),
            len(state),
            Saved(state, kept),
            question_end=slot.question_end,
            marks=tuple(Mark(each.length, len(each.state), each.is_lasting) for each in kept),
        )

    def _earliest(self, length: int) -> int:
        """The shortest prefix that a saved state of this length can be truncated to."""
        if not self._can_roll_back:
            return length
        # llama.cpp saves only the last window of a sliding-window layer.
        return length - 1 if 0 < self._context.model.window < length else 0
