"""Remembers the files that a result was made from, to tell when it is stale."""

import os
import stat
import time
from pathlib import Path
from typing import Final

from gateway.catalog import yaml
from gateway.errors import is_out_of_descriptors

Stamp = tuple[int, int, int, int] | None
# File times are coarse, so a file that changed this recently can change again and keep its stamp.
# Such a file is compared by content.
_RECENT_NS: Final = 2_000_000_000


def stamp(path: Path | str) -> Stamp:
    """Inode, size, and the times of the last write and change; None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_small(path: Path, limit_bytes: int = yaml.MAX_BYTES) -> bytes:
    """A regular file's content. Raises YardError."""
    try:
        status = path.stat()
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(status.st_mode):
            raise yaml.config_error(path, 0, "this is not a file", "Name a file")
        if status.st_size > limit_bytes:
            raise yaml.config_error(
                path, 0, f"the file is over {limit_bytes >> 20} MiB", "Check what it holds"
            )
        return path.read_bytes()
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        remedy = "Check the path and its permissions"
        raise yaml.config_error(path, 0, f"cannot read the file ({error.strerror})", remedy) from None


class Watch:
    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._recent: dict[Path, bytes] = {}

    def exists(self, path: Path) -> bool:
        """Whether `path` is a file. Creating, deleting or changing it makes this watch stale."""
        self._stamps.setdefault(path, stamp(path))
        return os.path.isfile(path)

    def read(self, path: Path, limit_bytes: int = yaml.MAX_BYTES) -> bytes:
        self.exists(path)
        data = read_small(path, limit_bytes)
        if self._is_recent(path):
            self._recent[path] = data
        return data

    def is_stale(self) -> bool:
        if any(stamp(path) != seen for path, seen in self._stamps.items()):
            return True
        for path, data in list(self._recent.items()):
            has_aged = not self._is_recent(path)
            try:
                if path.read_bytes() != data:
                    return True
            except OSError as error:
                return not is_out_of_descriptors(error)
            if has_aged:
                self._recent.pop(path, None)
        return False

    def _is_recent(self, path: Path) -> bool:
        seen = self._stamps[path]
        return seen is not None and abs(time.time_ns() - seen[3]) < _RECENT_NS
