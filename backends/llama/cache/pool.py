"""The KV cache that all requests share: which sequence id holds which tokens, and whether it is idle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from backends.llama.cache.cells import Cells
from backends.llama.cache.checkpoints import (
    NEAR_THE_END,
    Checkpoint,
    Checkpoints,
    appended,
    resume_length,
    thinned,
    total_bytes,
    up_to,
)
from backends.llama.cache.disk import Entry
from backends.llama.cache.eviction import key_of
from backends.llama.cache.match import Match, Query, best_match, is_earlier_turn
from backends.llama.cache.tree import PrefixTree
from backends.llama.native.context import Context, State
from backends.llama.tokens import Tokens, pack
from backends.sequences import window_cells


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    scope: str
    # Exactly the tokens whose cells it holds.
    tokens: Tokens = field(default_factory=pack)
    # For an idle chat: the start of its next turn, and how many of `tokens` were prefilled ahead like that.
    next_turn: Tokens = field(default_factory=pack)
    ahead_tokens: int = 0
    checkpoints: Checkpoints = ()
    # As in `Query`, for the last prompt that it served.
    question_end: int = 0


class Pool:
    """Only the engine's thread may use it. The key that holds the most loses its least recently used slot.

    llama.cpp reuses a cell that has left the window only if one sequence owns it. So a fork gets a copy of
    its window, and each slot pins at most one window of cells.
    """

    def __init__(
        self,
        context: Context,
        can_roll_back: bool,
        on_evict: Callable[[Slot], object],
        checkpoint_cap_bytes: int,
    ) -> None:
        self.capacity = context.cells
        self._context = context
        self._can_roll_back = can_roll_back
        self._window = context.model.window
        # A recurrent or sliding-window state cannot always be truncated.
        self.needs_checkpoints = not can_roll_back or self._window > 0
        self._checkpoint_cap_bytes = checkpoint_cap_bytes
        shape = context.shape
        self._window_cells = window_cells(context.cells, self._window, shape.sequences, shape.tokens)
        # Window layers have no more cells than the pool. If that is too few for every id, they are counted.
        self._counts_windows = (
            self._window > 0 and self._window_cells < self._window * shape.sequences + shape.tokens
        )
        self._slots: set[Slot] = set()
        self._on_evict = on_evict
        self._cells = Cells()
        self._tree: PrefixTree[Slot] = PrefixTree()
        self._free_ids = list(reversed(range(context.shape.sequences)))
        self.idle: dict[Slot, None] = {}
        # Slots that have changed since the tree saw them. Indexing each token would slow every step.
        self._stale: set[Slot] = set()

    @property
    def used(self) -> int:
        return self._cells.used

    @property
    def checkpoint_bytes(self) -> int:
        return _checkpoint_bytes(self._slots)

    def holds_windows(self, sequences: Iterable[tuple[int, bool]]) -> bool:
        """Whether sequences of these lengths, with pictures or not, can run together in the window layers."""
        most = self._window + self._context.shape.tokens
        pinned = (length if has_pictures else min(length, most) for length, has_pictures in sequences)
        return not self._counts_windows or sum(pinned) <= self._window_cells

    @property
    def idle_cells(self) -> int:
        """The cells that only idle slots hold."""
        return self.used - self.held_by([slot for slot in self._slots if slot not in self.idle])

    def held_by(self, slots: list[Slot]) -> int:
        return self._cells.held_by(slot.id for slot in slots)

    def match(self, query: Query) -> Match[Slot]:
        while self._stale:
            slot = self._stale.pop()
            self._tree.put(slot, slot.scope, slot.tokens)

        def resume(slot: Slot, length: int) -> int:
            return (
                length if self._can_truncate(slot, query, length) else resume_length(slot.checkpoints, length)
            )

        return best_match(query, self._tree.matches(query.scope, query.tokens), resume)

    def open(self, query: Query, match: Match[Slot]) -> Slot:
        """Return a busy slot that starts with the matched tokens. Some id must be free or idle."""
        source, length = match.holder, match.length
        if source is None:
            slot = self._new_slot(query.scope)
        else:
            can_truncate = self._can_truncate(source, query, length)
            slot = self._take_or_fork(source, query, match)
            position = query.layout.position(length)
            if not can_truncate:
                is_loaded = self._context.restore(
                    slot.id, up_to(slot.checkpoints, length)[-1].state, partial=True
                )
                length, position = (length, position) if is_loaded else (0, 0)
            if length < len(slot.tokens):
                self._truncate(slot, length, position)
            if self._window and can_truncate and slot is not source:
                self._copy_window(slot)
        slot.question_end = query.question_end
        return slot

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record tokens that have been computed into the slot."""
        slot.tokens += tokens
        self._cells.extend(slot.id, len(tokens))
        self._stale.add(slot)

    def checkpoint(self, slot: Slot, is_lasting: bool) -> None:
        """Keep a busy slot's present state. Idle slots, with their checkpoints, are evicted to make room."""
        if (state := self._context.partial_state(slot.id)) is not None:
            cap_bytes = self._cap_bytes(len(state))
            newest = Checkpoint(len(slot.tokens), state, is_lasting)
            slot.checkpoints = thinned(appended(slot.checkpoints, newest), cap_bytes)
            self._limit_checkpoints(cap_bytes)

    def restore(self, entry: Entry, state: State, checkpoints: Checkpoints) -> Slot | None:
        """Load saved state into an idle slot. Returns None if it does not fit or llama.cpp refuses it."""
        if not self.ensure_free(len(entry.tokens), min(len(entry.tokens), self._window)):
            return None
        slot = self._new_slot(entry.scope)
        if not self._context.restore(slot.id, state):
            self.drop(slot)
            return None
        self.extend(slot, entry.tokens)
        slot.checkpoints, slot.question_end = checkpoints, entry.question_end
        if checkpoints:
            self._limit_checkpoints(self._cap_bytes(len(checkpoints[-1].state)))
        self.release(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """Make it the most recently used of the idle slots."""
        self.idle.pop(slot, None)
        self.idle[slot] = None

    def drop(self, slot: Slot) -> None:
        self._truncate(slot, 0, 0)
        self.idle.pop(slot, None)
        self._stale.discard(slot)
        self._tree.discard(slot)
        self._slots.discard(slot)
        self._free_ids.append(slot.id)

    def evict(self, slot: Slot) -> None:
        self._on_evict(slot)
        self.drop(slot)

    def ensure_free(self, cells: int, in_window: int | None = None) -> bool:
        """Evict idle slots until this many cells are free. Returns false if they cannot be."""
        in_window = cells if in_window is None else in_window
        while self.capacity - self._cells.used < cells or not self._has_window_cells(in_window):
            if not self.idle:
                return False
            lacks_cells = self.capacity - self._cells.used < cells
            self.evict(self.victim(self.idle, self.held_by if lacks_cells else self._windows_of))
        return True

    def victim(self, oldest_first: Iterable[Slot], size: Callable[[list[Slot]], int]) -> Slot:
        """The oldest of these slots whose key holds the most by `size`. Its busy slots count too."""
        oldest: dict[str, Slot] = {}
        for slot in oldest_first:
            oldest.setdefault(key_of(slot.scope), slot)
        if len(oldest) == 1:
            return oldest.popitem()[1]
        owned: dict[str, list[Slot]] = {}
        for slot in self._slots:
            owned.setdefault(key_of(slot.scope), []).append(slot)
        return oldest[max(oldest, key=lambda key: size(owned[key]))]

    def _windows_of(self, slots: Iterable[Slot]) -> int:
        return sum(min(len(slot.tokens), self._window) for slot in slots)

    def _has_window_cells(self, cells: int) -> bool:
        if not self._counts_windows:
            return True
        return cells + self._windows_of(self._slots) <= self._window_cells

    def _can_truncate(self, slot: Slot, query: Query, length: int) -> bool:
        if length == len(slot.tokens) or not self.needs_checkpoints:
            return True
        oldest_needed = max(0, query.layout.position(length) - self._window + 1)
        return self._can_roll_back and 0 <= self._context.first_position(slot.id) <= oldest_needed

    def _take_or_fork(self, source: Slot, query: Query, match: Match[Slot]) -> Slot:
        """An idle source is taken over if the prompt replaces it, or if there is no room for both."""
        is_outgrown = match.length == len(source.tokens) or (
            self.needs_checkpoints
            and (
                match.shared == len(source.tokens)
                or is_earlier_turn(source, match.shared, query.question_end)
            )
        )
        is_idle = source in self.idle
        self.idle.pop(source, None)
        if not (is_idle and is_outgrown):
            has_room = bool(self._free_ids or self.idle) and self.ensure_free(
                0, min(match.length, self._window)
            )
            if has_room or not is_idle:
                slot = self._fork(source)
                if is_idle:
                    self.release(source)
                return slot
            self._on_evict(source)
        source.next_turn, source.ahead_tokens = pack(), 0
        return source

    def _copy_window(self, slot: Slot) -> None:
        state = self._context.partial_state(slot.id) if slot.tokens else None
        if state is None or not self._context.restore(slot.id, state, partial=True):
            self._truncate(slot, 0, 0)

    def _cap_bytes(self, checkpoint_bytes: int) -> int:
        return max(self._checkpoint_cap_bytes, NEAR_THE_END * checkpoint_bytes)

    def _limit_checkpoints(self, cap_bytes: int) -> None:
        while self.checkpoint_bytes > cap_bytes:
            if idle := [slot for slot in self.idle if slot.checkpoints]:
                self.evict(self.victim(idle, _checkpoint_bytes))
            else:
                slot = max(self._slots, key=lambda slot: (len(slot.checkpoints), slot.id))
                fewer = thinned(slot.checkpoints, total_bytes(slot.checkpoints) - 1)
                slot.checkpoints = fewer if len(slot.checkpoints) > 1 else ()

    def _new_slot(self, scope: str) -> Slot:
        if not self._free_ids:
            self.evict(self.victim(self.idle, len))
        self._slots.add(slot := Slot(self._free_ids.pop(), scope))
        return slot

    def _fork(self, source: Slot) -> Slot:
        slot = self._new_slot(source.scope)
        self._context.share(source.id, slot.id)
        self._cells.share(source.id, slot.id)
        slot.tokens, slot.checkpoints = source.tokens[:], source.checkpoints
        self._stale.add(slot)
        return slot

    def _truncate(self, slot: Slot, length: int, position: int) -> None:
        if not self._context.truncate(slot.id, position):
            self._context.truncate(slot.id)
            length = 0
        self._cells.truncate(slot.id, length)
        del slot.tokens[length:]
        slot.checkpoints = up_to(slot.checkpoints, length)
        self._stale.add(slot)


def _checkpoint_bytes(slots: Iterable[Slot]) -> int:
    return sum(len(each.state) for each in {each for slot in slots for each in slot.checkpoints})
