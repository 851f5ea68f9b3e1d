"""Saved prefixes as files, in one folder that all models share under one cap.

A file is a header, the scope, the tokens, llama.cpp's state, and a checksum of all of those.
"""

import mmap
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from backends.llama.native.context import State
from backends.llama.tokens import Tokens, pack

VERSION = 1
MAX_FILES = 2048
_MAGIC = b"LYKV"
# Magic, version, the model's identity, bytes of scope, tokens, earliest length, bytes of state.
_HEADER = struct.Struct("<4sI16sIIIQ")
_CHECKSUM_BYTES = 8
_PIECE_BYTES = 2 << 20
# A partial file this old has lost its writer.
_ABANDONED_S = 600


@dataclass(eq=False, slots=True)
class Entry:
    scope: str
    tokens: Tokens
    # The shortest prefix that the state can be cut back to.
    earliest: int
    state_bytes: int
    # The state is in RAM, on disk, or both.
    state: State | None = None
    path: Path | None = None


class Disk:
    """Methods raise OSError. Other workers add and remove files at any time."""

    def __init__(self, folder: Path, identity: bytes, cap_bytes: int) -> None:
        self.cap_bytes = cap_bytes
        self._folder = folder
        self._identity = identity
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
            *kind, scope_bytes, count, earliest, state_bytes = _HEADER.unpack(file.read(_HEADER.size))
            size = _HEADER.size + scope_bytes + 8 * count + state_bytes + _CHECKSUM_BYTES
            if kind != [_MAGIC, VERSION, self._identity] or size != os.fstat(file.fileno()).st_size:
                return None
            entry = Entry(file.read(scope_bytes).decode(), pack(), earliest, state_bytes)
            entry.tokens.frombytes(file.read(8 * count))
        except (struct.error, ValueError):
            return None
        return entry

    def _head(self, entry: Entry) -> bytes:
        scope = entry.scope.encode()
        sizes = (len(scope), len(entry.tokens), entry.earliest, entry.state_bytes)
        return _HEADER.pack(_MAGIC, VERSION, self._identity, *sizes) + scope + entry.tokens.tobytes()

    def read(self, entry: Entry, path: Path) -> State | None:
        """None if the file is not, to the byte, what was written for this entry."""
        head = self._head(entry)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != len(head) + entry.state_bytes + _CHECKSUM_BYTES:
                return None
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        checksum = xxhash.xxh3_64(head)
        checksum.update(state := data[len(head) : -_CHECKSUM_BYTES].data)
        if data[: len(head)].tobytes() + data[-_CHECKSUM_BYTES:].tobytes() != head + checksum.digest():
            return None
        return np.frombuffer(state, np.uint8)

    def write(self, entry: Entry, state: State, pause: Callable[[], object]) -> Path | None:
        """Calls `pause` between pieces. Returns None if the entry alone is over the cap."""
        head = self._head(entry)
        size = len(head) + len(state) + _CHECKSUM_BYTES
        if size > self.cap_bytes:
            return None
        self._make_folder()
        self.trim(size)
        path = self._folder / f"{self._identity.hex()}-{xxhash.xxh3_128_hexdigest(head)}.kv"
        descriptor, part = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(head)
                checksum = xxhash.xxh3_64(head)
                for start in range(0, len(state), _PIECE_BYTES):
                    pause()
                    checksum.update(piece := state[start : start + _PIECE_BYTES].data)
                    file.write(piece)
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

    def trim(self, room_bytes: int = 0) -> None:
        """Remove the least recently used files of any model until `room_bytes` more would fit."""
        files = self._files()
        excess = sum(status.st_size for _, status in files) + room_bytes - self.cap_bytes
        for index, (path, status) in enumerate(files):
            is_abandoned = time.time() - status.st_mtime > _ABANDONED_S and path.suffix == ".part"
            if is_abandoned or excess > 0 or len(files) - index > MAX_FILES:
                path.unlink(missing_ok=True)
                excess -= status.st_size

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        with os.scandir(self._folder) as listing:
            for item in listing:
                with suppress(FileNotFoundError):
                    if item.name.endswith((".kv", ".part")) and item.is_file(follow_symlinks=False):
                        files.append((Path(item.path), item.stat()))
        return sorted(files, key=lambda file: file[1].st_mtime_ns)
