"""File system helpers for installs: disk space, errors with a remedy, and work off the event loop."""

import asyncio
import errno
import fcntl
import hashlib
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from gateway.errors import YardError
from gateway.units import format_bytes

T = TypeVar("T")

# Holds records, locks and snapshots. Model listings skip it, as they do every dot file.
OWN_FOLDER = ".llamayard"
HEARTBEAT_S = 5.0
SILENT_HOLDER_S = 120.0


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def require_space(path: Path, needed_bytes: int) -> None:
    if needed_bytes > (free := free_bytes(path)):
        sizes = f"{format_bytes(needed_bytes)} is needed in {path}, and {format_bytes(free)} is free"
        remedy = "Make room, or set MODELS_PATH to a larger disk, then install again"
        raise YardError("disk_full", f"The disk is too full: {sizes}", remedy)


@contextmanager
def file_errors_explained(folder: Path) -> Iterator[None]:
    """Turn the file system's errors into ones with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = f"The disk is full ({error.strerror}) in {folder}"
            raise YardError("disk_full", cause, "Make room, then install again") from None
        cause = f"{error.filename or folder} cannot be changed ({error.strerror or error})"
        raise YardError(
            "internal_error", cause, "Make MODELS_PATH a folder that this user can write"
        ) from None
    except UnicodeEncodeError:
        cause = f"A name cannot be spelt in this system's encoding, {sys.getfilesystemencoding()}"
        raise YardError("invalid_request", cause, "Use an ASCII name, or set LANG=C.UTF-8") from None


def remove(folder: Path, path: Path) -> None:
    """Delete a file, if it is there, and the folders below `folder` that are then empty."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.unlink()
    with suppress(OSError):
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


async def in_thread(work: Callable[[], T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Run `work` off the loop. A cancelled caller still waits for it, so its lock covers every write."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


@asynccontextmanager
async def exclusive(
    folder: Path, key: str, waiting: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """Hold `key` against other tasks and processes. The holder's death frees it.

    The holder keeps touching the lock file, so a waiter can tell a long download from a frozen one.
    """
    path = folder / OWN_FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    seen, seen_at = 0, time.monotonic()
    while (descriptor := _try_lock(path)) is None:
        with suppress(FileNotFoundError):
            if (beat := path.stat().st_mtime_ns) != seen:
                seen, seen_at = beat, time.monotonic()
        if time.monotonic() - seen_at > SILENT_HOLDER_S:
            cause = f"Another process holds {key} and has been frozen for {SILENT_HOLDER_S:g} s"
            raise YardError("conflict", cause, "End that process, then try again")
        waiting()
        await asyncio.sleep(0.1)
    heartbeat = asyncio.create_task(_beat(descriptor))
    try:
        yield
    finally:
        heartbeat.cancel()
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    locked = False
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder deletes the file, and a lock on a deleted file excludes nobody.
            locked = os.path.samestat(os.fstat(descriptor), path.stat())
    finally:
        if not locked:
            os.close(descriptor)
    return descriptor if locked else None


async def _beat(descriptor: int) -> None:
    while True:
        with suppress(OSError):
            os.utime(descriptor)
        await asyncio.sleep(HEARTBEAT_S)
