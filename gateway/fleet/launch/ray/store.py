"""A node's copies of weights that it does not share with the gateway, each verified on arrival."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from google.protobuf.message import Message

# A verified copy carries this modification time, so any later write to it shows.
VERIFIED_MTIME_NS = 10**18


@dataclass(frozen=True)
class FileStamp:
    """A file as the gateway sees it. A node that sees the same size and time shares the folder."""

    path: str
    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        stat = path.stat()
        return cls(str(path), stat.st_size, stat.st_mtime_ns)

    def is_here(self) -> bool:
        try:
            return FileStamp.of(Path(self.path)) == self and os.access(self.path, os.R_OK)
        except OSError:
            return False


class IncomingFile:
    """A file that is being received. It holds the file's lock, so a node has one writer for each."""

    def __init__(self, target: Path, lock: FileLock) -> None:
        self._target = target
        self._lock = lock
        self._partial = target.with_suffix(".part").open("wb")
        self._hash = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self._partial.write(chunk)
        self._hash.update(chunk)

    def finish(self) -> None:
        """Raises ValueError, and keeps nothing, if the bytes are not the promised ones."""
        partial = Path(self._partial.name)
        try:
            with self._partial:
                self._partial.flush()
                os.fsync(self._partial.fileno())
            if (digest := self._hash.hexdigest()) != self._target.name:
                raise ValueError(f"the copy has SHA-256 {digest}, not {self._target.name}")
            os.utime(partial, ns=(VERIFIED_MTIME_NS, VERIFIED_MTIME_NS))
            partial.replace(self._target)
        finally:
            partial.unlink(missing_ok=True)
            self._lock.release()


class Store:
    def __init__(self, state_path: Path) -> None:
        self._folder = state_path / "weights-v1"

    def open(self, digest: str, size_bytes: int) -> IncomingFile | None:
        """None if the file is here already. Blocks while another worker of this node fetches it."""
        target = self._folder / "sha256" / digest
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(target.with_suffix(".lock"), thread_local=False)
        lock.acquire()
        if FileStamp(str(target), size_bytes, VERIFIED_MTIME_NS).is_here():
            lock.release()
            return None
        return IncomingFile(target, lock)

    def arrange(self, digests: Mapping[str, str]) -> dict[str, str]:
        """Give the copies their old names and neighbours, which split files need. Maps old paths to new."""
        moved = {}
        for path, digest in digests.items():
            parent = Path(path).parent
            neighbours = sorted(item for item in digests.items() if Path(item[0]).parent == parent)
            link = self._folder / hashlib.sha256(repr(neighbours).encode()).hexdigest()[:24] / Path(path).name
            link.parent.mkdir(exist_ok=True)
            with FileLock(link.parent / ".lock"):
                if not link.is_symlink():
                    link.symlink_to(Path("..", "sha256", digest))
            moved[path] = str(link)
        return moved


def move_paths(message: Message, moved: Mapping[str, str]) -> None:
    """Replace each path in a spec, at any depth, with the place of its copy."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, moved.get(value, value))
        elif isinstance(value, Message):
            move_paths(value, moved)
        elif isinstance(value, Mapping):
            for key, text in list(value.items()):
                if isinstance(text, str) and text in moved:
                    value[key] = moved[text]  # type: ignore[index]
        elif field.message_type:
            for item in value:
                move_paths(item, moved)
