"""Tells whether two processes mean the same models folder, which a path alone does not.

A server in a container, or behind a tunnel, has paths that mean something else here.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def folder_id(path: Path) -> str:
    """The same for every path to one folder on one machine. The folder need not exist yet."""
    nearest = nearest_existing(path)
    status, boot = nearest.stat(), ""
    # Machines made from one image have the same inodes. Containers share their host's boot id.
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = (boot, status.st_dev, status.st_ino, path.parts[len(nearest.parts) :])
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
