"""A worker's private temporary folder, which holds its socket."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

# A socket's path may have about 104 bytes.
MAX_TEMP_PATH_BYTES = 64
_PREFIX, _SUFFIX = "llamayard-", ".worker"


class WorkerFolder:
    """The folder is locked while its owner runs, so an unlocked one is known to be abandoned."""

    def __init__(self) -> None:
        temporary = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent())
        self._lock = os.open(temporary, os.O_RDONLY)
        # Where locks do not work, they fail for `remove_abandoned` too.
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = Path(temporary).rename(temporary + _SUFFIX)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def remove_abandoned() -> None:
    with suppress(OSError):
        for path in Path(_parent()).glob(f"{_PREFIX}*{_SUFFIX}"):
            with suppress(OSError):
                _remove_unless_locked(path)


def _remove_unless_locked(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(folder).st_uid == os.getuid():
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
    finally:
        os.close(folder)


def _parent() -> str:
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= MAX_TEMP_PATH_BYTES else "/tmp"
