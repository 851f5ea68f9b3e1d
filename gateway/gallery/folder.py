"""File system helpers for installs: disk space, errors with a remedy, and work off the event loop."""

import asyncio
import errno
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from gateway.errors import YardError
from gateway.units import format_bytes

T = TypeVar("T")

# Holds records, locks and snapshots. Model listings skip it, as they do every dot file.
OWN_FOLDER = ".llamayard"


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def device(path: Path) -> int:
    return _nearest_existing(path).stat().st_dev


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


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
