"""Sends a node the files that it cannot read from a shared folder."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from gateway.fleet.launch.launcher import Launch
from gateway.fleet.launch.ray.store import FileStamp

CHUNK_BYTES = 8 * 1024**2


class FileSender:
    def __init__(self) -> None:
        self._digests: dict[FileStamp, str] = {}

    async def send_missing(self, actor: Any, launch: Launch) -> dict[str, str]:
        """Returns the SHA-256 of each file that the node holds as a copy, by its path here."""
        paths = list(launch.files)
        if (source := launch.entry.rpartition(":")[0]).endswith(".py"):
            paths.append(Path(source))
        stamps = [FileStamp.of(path) for path in dict.fromkeys(paths)]
        shared = await actor.shares.remote(stamps)
        # Files of one folder find each other by name, so they move together or not at all.
        unshared = {Path(stamp.path).parent for stamp, here in zip(stamps, shared, strict=True) if not here}
        digests = {}
        for stamp in stamps:
            if Path(stamp.path).parent in unshared:
                digests[stamp.path] = await self._digest(stamp, launch)
                if await actor.wants.remote(digests[stamp.path], stamp.size_bytes):
                    async for chunk in _chunks(stamp, launch, "sending weights"):
                        await actor.receive.remote(chunk)
                    await actor.receive.remote(b"")
        return digests

    async def _digest(self, stamp: FileStamp, launch: Launch) -> str:
        if stamp not in self._digests:
            digest = hashlib.sha256()
            async for chunk in _chunks(stamp, launch, "hashing weights"):
                await asyncio.to_thread(digest.update, chunk)
            self._digests[stamp] = digest.hexdigest()
        return self._digests[stamp]


async def _chunks(stamp: FileStamp, launch: Launch, phase: str) -> AsyncIterator[bytes]:
    with open(stamp.path, "rb") as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk
            launch.progress(phase, file.tell() / max(1, stamp.size_bytes))
