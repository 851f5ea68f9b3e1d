"""A download's bytes, in pieces that are worth a switch of threads."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from pathlib import Path

from gateway.gallery.folder import in_thread

BLOCK_BYTES = 8 * 1024**2
WRITE_BYTES = 1024**2
REPORT_EVERY_S = 0.1


async def batched(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Join chunks, since TLS gives 16 KiB at a time and each write costs a switch of threads.

    What has arrived is passed on when the host pauses, and before a failure is raised.
    """
    waiting = bytearray()

    async def fill() -> bool:
        """Returns whether more may follow."""
        async for chunk in chunks:
            waiting.extend(chunk)
            if len(waiting) >= WRITE_BYTES:
                return True
        return False

    filling = asyncio.create_task(fill())
    try:
        while True:
            ended, _ = await asyncio.wait([filling], timeout=REPORT_EVERY_S)
            if batch := bytes(waiting):
                waiting.clear()
                yield batch
            if ended:
                if not filling.result():
                    return
                filling = asyncio.create_task(fill())
    finally:
        filling.cancel()
        await asyncio.gather(filling, return_exceptions=True)


async def blocks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while block := await in_thread(partial(file.read, BLOCK_BYTES)):
            yield block
