"""The KV cache that all requests share: which sequence id holds which tokens, and whether it is idle."""

from collections.abc import Callable
from dataclasses import dataclass, field

from backends.llama.cache.cells import Cells
from backends.llama.cache.match import Match, Query, best_match
from backends.llama.cache.tree import PrefixTree
from backends.llama.native.context import Context, State
from backends.llama.tokens import Tokens, pack


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    scope: str
    # Exactly the tokens whose cells it holds.
    tokens: Tokens = field(default_factory=pack)
    # For an idle chat: the start of its next turn, and how many of `tokens` were prefilled ahead like that.
    next_turn: Tokens = field(default_factory=pack)
    ahead_tokens: int = 0


class Pool:
    """Only the engine's thread may use it. Idle slots are evicted least recently used first."""

    def __init__(self, context: Context, can_roll_back: bool, on_evict: Callable[[Slot], object]) -> None:
        self.capacity = context.cells
        self._context = context
        self._can_roll_back = can_roll_back
        self._window = context.model.window
        # A recurrent or sliding-window state cannot always be truncated, so it is checkpointed into slots.
        self.needs_checkpoints = not can_roll_back or self._window > 0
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

    def held_by(self, slots: list[Slot]) -> int:
        return self._cells.held_by(slot.id for slot in slots)

    def match(self, query: Query) -> Match[Slot]:
        while self._stale:
            slot = self._stale.pop()
            self._tree.put(slot, slot.scope, slot.tokens)

        def resumes(slot: Slot, length: int) -> bool:
            if not self._can_roll_back:
                return length == len(slot.tokens)
            oldest_needed = max(0, query.layout.position(length) - self._window + 1)
            return not self._window or 0 <= self._context.first_position(slot.id) <= oldest_needed

        return best_match(query, self._tree.matches(query.scope, query.tokens), resumes)

    def open(self, query: Query, source: Slot | None = None, length: int = 0) -> Slot:
        """Return a busy slot that starts with `length` tokens of `source`. Some id must be free or idle."""
        if source is None:
            return self._new_slot(query.scope)
        is_idle = source in self.idle
        is_outgrown = length == len(source.tokens) and not self.needs_checkpoints
        if is_idle and (is_outgrown or not (self._free_ids or len(self.idle) > 1)):
            if not is_outgrown:
                self._on_evict(source)
            del self.idle[source]
            slot = source
            slot.next_turn, slot.ahead_tokens = pack(), 0
        else:
            if is_idle:
                self.release(source)
            slot = self._fork(source)
        if length < len(slot.tokens):
            self._truncate(slot, length, query.layout.position(length))
        return slot

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record tokens that have been computed into the slot."""
        slot.tokens += tokens
        self._cells.extend(slot.id, len(tokens))
        self._stale.add(slot)

    def checkpoint(self, slot: Slot) -> Slot | None:
        """Keep the slot's present state as an idle one, if an id can be had."""
        if not (self._free_ids or self.idle):
            return None
        self.release(copy := self._fork(slot))
        return copy

    def restore(self, scope: str, tokens: Tokens, state: State) -> Slot | None:
        """Load saved state into an idle slot. Returns None if it does not fit or llama.cpp refuses it."""
        if not self.ensure_free(len(tokens)):
            return None
        slot = self._new_slot(scope)
        if not self._context.restore(slot.id, state):
            self.drop(slot)
            return None
        self.extend(slot, tokens)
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
        self._free_ids.append(slot.id)

    def evict(self, slot: Slot) -> None:
        self._on_evict(slot)
        self.drop(slot)

    def ensure_free(self, cells: int) -> bool:
        """Evict idle slots until this many cells are free. Returns false if they cannot be."""
        while self.capacity - self._cells.used < cells:
            if not self.idle:
                return False
            self.evict(next(iter(self.idle)))
        return True

    def _new_slot(self, scope: str) -> Slot:
        if not self._free_ids:
            self.evict(next(iter(self.idle)))
        return Slot(self._free_ids.pop(), scope)

    def _fork(self, source: Slot) -> Slot:
        slot = self._new_slot(source.scope)
        self._context.share(source.id, slot.id)
        self._cells.share(source.id, slot.id)
        slot.tokens = source.tokens[:]
        self._stale.add(slot)
        return slot

    def _truncate(self, slot: Slot, length: int, position: int) -> None:
        if not self._context.truncate(slot.id, position):
            self._context.truncate(slot.id)
            length = 0
        self._cells.truncate(slot.id, length)
        del slot.tokens[length:]
        self._stale.add(slot)
