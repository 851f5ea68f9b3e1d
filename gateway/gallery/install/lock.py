"""Locks that keep two installs, in one process or in several, from writing the same model or file."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Final

from filelock import FileLock, Timeout

from gateway.catalog.watch import stamp
from gateway.errors import YardError
from gateway.gallery.folder import OWN_FOLDER
from gateway.gallery.install.manifest import digest

HEARTBEAT_S: Final = 5.0
SILENT_HOLDER_S: Final = 120.0
POLL_S: Final = 0.1


@asynccontextmanager
async def exclusive(
    folder: Path, key: str, waiting: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """Hold `key` against other tasks and processes. The lock is freed if its holder dies.

    The holder keeps touching a heartbeat file, so a waiter can tell a long download from a frozen process.
    It is not the lock file, which a waiter's own attempts may touch.
    """
    path = folder / OWN_FOLDER / f"{digest(key)[:32]}.lock"
    heartbeat_path = path.with_suffix(".heartbeat")
    lock = FileLock(path, blocking=False, thread_local=False)
    await _acquire(lock, heartbeat_path, key, waiting)
    heartbeat = asyncio.create_task(_keep_touching(heartbeat_path))
    try:
        yield
    finally:
        heartbeat.cancel()
        try:
            heartbeat_path.unlink(missing_ok=True)
            # Deleting it while it is held is safe: filelock does not accept a lock on a deleted file.
            path.unlink(missing_ok=True)
        finally:
            lock.release()


async def _acquire(lock: FileLock, heartbeat_path: Path, key: str, waiting: Callable[[], None]) -> None:
    seen, seen_at = stamp(heartbeat_path), time.monotonic()
    while True:
        with suppress(Timeout):
            lock.acquire()
            return
        if (latest := stamp(heartbeat_path)) != seen:
            seen, seen_at = latest, time.monotonic()
        if time.monotonic() - seen_at > SILENT_HOLDER_S:
            cause = f"Another process holds {key} and has been frozen for {SILENT_HOLDER_S:g} s"
            raise YardError("conflict", cause, "End that process, then try again")
        waiting()
        await asyncio.sleep(POLL_S)


async def _keep_touching(path: Path) -> None:
    while True:
        with suppress(OSError):
            path.touch()
        await asyncio.sleep(HEARTBEAT_S)
