"""Opens the SQLite files under STATE_PATH, and checks their format version."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from gateway.errors import YardError

FORMAT_VERSION: Final = 1
LOCK_TIMEOUT_S: Final = 5


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, it never takes a file that cannot be reached for one that is not there."""
    return stamp(path) is not None


def stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file does."""
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unusable(path, error.strerror) from None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@contextmanager
def transaction(path: Path, schema: str) -> Iterator[sqlite3.Connection]:
    """Commits when the block ends without an error. A new file is owner-only, and is given `schema`."""
    try:
        if not exists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        with closing(sqlite3.connect(path, LOCK_TIMEOUT_S)) as database, database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.executescript(f"BEGIN; {schema}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT")
            elif version != FORMAT_VERSION:
                cause = f"{path} has format version {version}, and this release reads {FORMAT_VERSION}"
                raise YardError("internal_error", cause, "Upgrade llamayard")
            yield database
    except OSError as error:
        raise _unusable(path, error.strerror) from None
    except sqlite3.Error as error:
        raise _unusable(path, str(error)) from None


def _unusable(path: Path, reason: str | None) -> YardError:
    remedy = "Check its permissions and the free space, or restore it from a backup"
    return YardError("internal_error", f"{path} cannot be used: {reason}", remedy)
