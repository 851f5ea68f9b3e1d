"""KV state that is kept outside the KV pool: the newest in RAM, and all of it on disk, within caps."""

import logging
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from backends.llama.cache.disk import MAX_FILES, Disk, Entry, Saved
from backends.llama.cache.eviction import eviction_order, key_of
from backends.llama.cache.match import Match, Query, best_match, is_earlier_turn
from backends.llama.cache.tree import PrefixTree
from backends.llama.native.context import State

# State may wait for the disk in this much memory even when the RAM tier is smaller.
MIN_BACKLOG_BYTES = 32 << 20
# While the engine computes, the writer pauses this long between pieces, so as not to take a core from it.
WRITER_PAUSE_S = 0.05

log = logging.getLogger(__name__)


class HostCache:
    """The engine's thread calls it, and never waits for the disk."""

    def __init__(self, ram_bytes: int, disk: Disk | None) -> None:
        # Set while the engine has nothing to compute.
        self.engine_is_idle = threading.Event()
        self.ram_bytes = ram_bytes
        # What the checkpoints of the pool's sequences leave of `ram_bytes`.
        self._ram_cap_bytes = ram_bytes
        self._disk = disk
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(2, "cache-reader")
        self._reads: WeakValueDictionary[Entry, Future[Saved | None]] = WeakValueDictionary()
        # A guess, until a read has been timed.
        self.disk_bytes_per_s = 1e9
        self._has_warned = False
        # Guards what follows, and where each entry is kept.
        self._lock = threading.RLock()
        self._tree: PrefixTree[Entry] = PrefixTree()
        self._in_ram: dict[Entry, None] = {}
        self._ram_bytes = 0
        self._unwritten: set[Entry] = set()
        for entry in disk.entries() if disk else ():
            self._tree.put(entry, entry.scope, entry.tokens)

    @property
    def cap_bytes(self) -> int:
        """The size of the larger tier."""
        return max(self._ram_cap_bytes, self._disk.cap_bytes if self._disk else 0)

    def match(self, query: Query) -> Match[Entry]:
        with self._lock:
            matches = self._tree.matches(query.scope, query.tokens)
            return best_match(query, matches, Entry.resume_length)

    def match_existing(self, query: Query) -> Match[Entry]:
        """As `match`, but first forgets entries whose files were removed to keep the disk's cap."""
        while (
            (entry := (match := self.match(query)).holder)
            and (path := entry.path)
            and not os.path.exists(path)
        ):
            self.forget(entry)
        return match

    def reserve(self, size: int) -> None:
        """Leave this much of the RAM tier to the checkpoints of the pool's sequences."""
        with self._lock:
            self._ram_cap_bytes = max(0, self.ram_bytes - size)
            self._trim_ram()

    def buffer(self, size: int) -> State | None:
        """Return a buffer for state of this size, or None if it could not be kept."""
        with self._lock:
            backlog = size + sum(entry.total_bytes for entry in self._unwritten)
        if self._disk is None or size >= self._disk.cap_bytes:
            return np.empty(size, np.uint8) if size <= self._ram_cap_bytes else None
        if backlog <= max(self._ram_cap_bytes, MIN_BACKLOG_BYTES):
            return np.empty(size, np.uint8)
        try:
            return self._disk.scratch(size) if backlog <= self._disk.cap_bytes else None
        except OSError as error:
            self._warn_once(error)
            return None

    def put(self, entry: Entry) -> None:
        with self._lock:
            outgrown = [
                other
                for other, shared in self._tree.matches(entry.scope, entry.tokens)
                if _replaces(entry, other, shared)
            ]
            self._tree.put(entry, entry.scope, entry.tokens)
            if self._disk:
                self._unwritten.add(entry)
                self._writer.submit(self._write, self._disk, entry, outgrown)
                # They stay until the new file is written, but must not push another chat out of RAM.
                self._in_ram = dict.fromkeys(filter(self._in_ram.__contains__, outgrown)) | self._in_ram
            else:
                for other in outgrown:
                    self.forget(other)
            if entry.total_bytes <= self._ram_cap_bytes:
                self._in_ram[entry] = None
                self._ram_bytes += entry.total_bytes
            self._trim_ram()
            # Files are removed without notice to keep the disk's cap, and their entries must not pile up.
            if len(self._tree) > 2 * MAX_FILES:
                self.forget(next(eviction_order(self._tree, _key, lambda _: 1)))

    def touch(self, entry: Entry) -> None:
        """Mark it as just used, so that the caps take others first."""
        with self._lock:
            if entry in self._in_ram:
                self._in_ram[entry] = self._in_ram.pop(entry)
        if entry.path:
            self._writer.submit(self._touch_file, entry)

    def fetch(self, entry: Entry) -> Future[Saved | None]:
        """Read and check a file on another thread. An entry that fails is forgotten, and gives None."""
        if (read := self._reads.get(entry)) is None:
            read = self._reads[entry] = self._reader.submit(self._read, entry)
        return read

    def forget(self, entry: Entry) -> None:
        with self._lock:
            self._tree.discard(entry)
            self._unwritten.discard(entry)
            path, entry.path = entry.path, None
            self._leave_ram(entry)
        if path:
            self._writer.submit(_remove, path)

    def flush(self) -> None:
        """Wait until every entry has been written, and what it replaces removed."""
        self.engine_is_idle.set()
        for _ in ("writes", "removals"):
            self._writer.submit(int).result()

    def _trim_ram(self) -> None:
        victims = eviction_order(self._in_ram, _key, lambda entry: entry.total_bytes)
        while self._ram_bytes > self._ram_cap_bytes:
            self._leave_ram(next(victims))

    def _leave_ram(self, entry: Entry) -> None:
        if entry in self._in_ram:
            del self._in_ram[entry]
            self._ram_bytes -= entry.total_bytes
        if entry not in self._unwritten:
            entry.saved = None
            if entry.path is None:
                self._tree.discard(entry)

    def _write(self, disk: Disk, entry: Entry, outgrown: list[Entry]) -> None:
        path = None
        # If the new file needs room, those that it replaces go before any other chat's.
        for old in filter(None, (other.path for other in outgrown)):
            with suppress(OSError):
                os.utime(old, (0, 0))
        try:
            if (saved := entry.saved) is not None:
                path = disk.write(entry, saved, lambda: self.engine_is_idle.wait(WRITER_PAUSE_S))
        except OSError as error:
            self._warn_once(error)
        with self._lock:
            entry.path = path
            self._unwritten.discard(entry)
            if entry not in self._in_ram:
                self._leave_ram(entry)
            for other in outgrown if path else ():
                if other.path == path:
                    other.path = None
                self.forget(other)

    def _touch_file(self, entry: Entry) -> None:
        try:
            if path := entry.path:
                os.utime(path)
        except OSError:
            self.forget(entry)

    def _read(self, entry: Entry) -> Saved | None:
        saved, started = None, time.perf_counter()
        with suppress(OSError, ValueError):
            if self._disk and (path := entry.path):
                saved = self._disk.read(entry, path)
        if saved is None:
            self.forget(entry)
        elif entry.total_bytes > MIN_BACKLOG_BYTES:
            rate = entry.total_bytes / (time.perf_counter() - started)
            self.disk_bytes_per_s = (self.disk_bytes_per_s + rate) / 2
        return saved

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning("The prompt cache cannot write to disk: %s", error)
        self._has_warned = True


def _key(entry: Entry) -> str:
    return key_of(entry.scope)


def _replaces(entry: Entry, other: Entry, shared: int) -> bool:
    """Whether `other` is an older copy of the same chat."""
    if shared == len(other.tokens):
        return entry.earliest <= other.earliest or bool(entry.marks)
    return is_earlier_turn(other, shared, entry.question_end)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
