"""Saved prefixes as files, in one folder that all models share under one cap.

A file is a header, the scope, the tokens, llama.cpp's state, and a checksum of all of those. Version 2 is for
models with checkpoints: it has a table of them after the tokens, and their states after the sequence's.
"""

import mmap
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from backends.llama.cache.checkpoints import MAX_CHECKPOINTS, Checkpoint, Checkpoints
from backends.llama.cache.eviction import eviction_order, key_of
from backends.llama.native.context import State
from backends.llama.tokens import Tokens, pack

MAX_FILES = 2048
_MAGIC = b"LYKV"
# Magic, version, the model's identity, bytes of scope, tokens, earliest length, bytes of state.
_HEADER = struct.Struct("<4sI16sIIIQ")
# In version 2: where the last question ends and the number of checkpoints; then a `Mark` for each.
_CHAT, _MARK = struct.Struct("<II"), struct.Struct("<IQ?")
_CHECKSUM_BYTES = 8
_PIECE_BYTES = 2 << 20
# A partial file this old has lost its writer.
_ABANDONED_S = 600
# Enough of a scope to hold its key.
_KEY_BYTES = 256


class Mark(NamedTuple):
    """A checkpoint without its state."""

    length: int
    state_bytes: int
    is_lasting: bool


class Saved(NamedTuple):
    state: State
    checkpoints: Checkpoints = ()


@dataclass(eq=False, slots=True)
class Entry:
    scope: str
    tokens: Tokens
    # The shortest prefix that the state can be cut back to without a checkpoint.
    earliest: int
    state_bytes: int
    # The state is in RAM, on disk, or both.
    saved: Saved | None = None
    path: Path | None = None
    question_end: int = 0
    marks: tuple[Mark, ...] = ()

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + sum(mark.state_bytes for mark in self.marks)

    def resume_length(self, length: int) -> int:
        if length >= self.earliest:
            return length
        return max((mark.length for mark in self.marks if mark.length <= length), default=0)


class _File(NamedTuple):
    # None for a file that is about to be written.
    path: Path | None
    # None for a file whose head cannot be read.
    key: str | None
    size: int


class Disk:
    """Methods raise OSError. Other workers add and remove files at any time."""

    def __init__(self, folder: Path, identity: bytes, cap_bytes: int) -> None:
        self.cap_bytes = cap_bytes
        self._folder = folder
        self._identity = identity
        # A file's name is a digest of its head, so its key never changes.
        self._keys: dict[Path, str | None] = {}
        self._make_folder()

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def entries(self) -> Iterator[Entry]:
        """This model's files, oldest first. Their checksums are tested only when they are read."""
        for path, _ in self._files():
            if path.suffix == ".kv" and path.name.startswith(self._identity.hex()):
                with suppress(OSError), path.open("rb") as file:
                    if entry := self._describe(file):
                        entry.path = path
                        yield entry
                    else:
                        path.unlink()

    def _describe(self, file: BinaryIO) -> Entry | None:
        try:
            magic, version, identity, scope_bytes, count, *sizes = _HEADER.unpack(file.read(_HEADER.size))
            size = os.fstat(file.fileno()).st_size
            is_ours = (magic, identity) == (_MAGIC, self._identity) and version in (1, 2)
            if not is_ours or scope_bytes + 8 * count > size:
                return None
            entry = Entry(file.read(scope_bytes).decode(), pack(), *sizes)
            entry.tokens.frombytes(file.read(8 * count))
            if version == 2:
                entry.question_end, marks = _CHAT.unpack(file.read(_CHAT.size))
                table = file.read(_MARK.size * min(marks, MAX_CHECKPOINTS))
                entry.marks = tuple(map(Mark._make, _MARK.iter_unpack(table)))
        except (struct.error, ValueError):
            return None
        return entry if size == file.tell() + entry.total_bytes + _CHECKSUM_BYTES else None

    def _head(self, entry: Entry) -> bytes:
        scope, chat = entry.scope.encode(), b""
        if entry.marks or entry.question_end:
            chat = _CHAT.pack(entry.question_end, len(entry.marks))
            chat += b"".join(_MARK.pack(*mark) for mark in entry.marks)
        sizes = (len(scope), len(entry.tokens), entry.earliest, entry.state_bytes)
        header = _HEADER.pack(_MAGIC, 2 if chat else 1, self._identity, *sizes)
        return header + scope + entry.tokens.tobytes() + chat

    def read(self, entry: Entry, path: Path) -> Saved | None:
        """None if the file is not, to the byte, what was written for this entry."""
        head = self._head(entry)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != len(head) + entry.total_bytes + _CHECKSUM_BYTES:
                return None
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        checksum = xxhash.xxh3_64(head)
        checksum.update((body := data[len(head) : -_CHECKSUM_BYTES]).data)
        if data[: len(head)].tobytes() + data[-_CHECKSUM_BYTES:].tobytes() != head + checksum.digest():
            return None
        ends = accumulate((mark.state_bytes for mark in entry.marks), initial=entry.state_bytes)
        state, *parts, _ = np.split(body, list(ends))
        # Checkpoints are copied, since they outlive the file.
        checkpoints = (
            Checkpoint(mark.length, part.copy(), mark.is_lasting)
            for mark, part in zip(entry.marks, parts, strict=True)
        )
        return Saved(state, tuple(checkpoints))

    def write(self, entry: Entry, saved: Saved, pause: Callable[[], object]) -> Path | None:
        """Calls `pause` between pieces. Returns None if the entry is over the cap, or its key's share."""
        head = self._head(entry)
        size = len(head) + entry.total_bytes + _CHECKSUM_BYTES
        self._make_folder()
        if not self.trim(_File(None, key_of(entry.scope), size)):
            return None
        path = self._folder / f"{self._identity.hex()}-{xxhash.xxh3_128_hexdigest(head)}.kv"
        descriptor, part = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(head)
                checksum = xxhash.xxh3_64(head)
                unpaused_bytes = _PIECE_BYTES
                for state in (saved.state, *(each.state for each in saved.checkpoints)):
                    for start in range(0, len(state), _PIECE_BYTES):
                        if unpaused_bytes >= _PIECE_BYTES:
                            pause()
                            unpaused_bytes = 0
                        checksum.update(piece := state[start : start + _PIECE_BYTES].data)
                        unpaused_bytes += file.write(piece)
                file.write(checksum.digest())
            os.replace(part, path)
        finally:
            Path(part).unlink(missing_ok=True)
        # Another worker may have written meanwhile.
        self.trim()
        return path

    def scratch(self, size: int) -> State:
        """A buffer backed by a nameless file, so that the kernel can take its memory back."""
        with tempfile.TemporaryFile(dir=self._folder) as file:
            # Without its blocks, a write to the map on a full disk would be a SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)

    def trim(self, *coming: _File) -> bool:
        """Remove files of any model to keep the limits. Removes none if what is `coming` would have to go."""
        sizes = {}
        for path, status in self._files():
            if path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_S:
                path.unlink(missing_ok=True)
            else:
                sizes[path] = status.st_size
        excess = sum(sizes.values()) + sum(file.size for file in coming) - self.cap_bytes
        if excess <= 0 and len(sizes) <= MAX_FILES:
            return True
        self._keys = {path: self._keys[path] if path in self._keys else _read_key(path) for path in sizes}
        files = [_File(path, self._keys[path], size) for path, size in sizes.items()]
        evicted = set()
        for file in eviction_order([*files, *coming], lambda file: file.key, lambda file: file.size):
            if excess <= 0:
                break
            if file.path is None:
                return False
            evicted.add(file.path)
            excess -= file.size
        kept = [path for path in sizes if path not in evicted]
        evicted.update(
            islice(eviction_order(kept, self._keys.get, lambda _: 1), max(0, len(kept) - MAX_FILES))
        )
        for path in evicted:
            path.unlink(missing_ok=True)
        return True

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        with os.scandir(self._folder) as listing:
            for item in listing:
                with suppress(FileNotFoundError):
                    if item.name.endswith((".kv", ".part")) and item.is_file(follow_symlinks=False):
                        files.append((Path(item.path), item.stat()))
        return sorted(files, key=lambda file: file[1].st_mtime_ns)


def _read_key(path: Path) -> str | None:
    with suppress(OSError, struct.error), path.open("rb") as file:
        magic, _, _, scope_bytes, *_ = _HEADER.unpack(file.read(_HEADER.size))
        if magic == _MAGIC:
            return key_of(file.read(min(scope_bytes, _KEY_BYTES)).decode(errors="replace"))
    return None
