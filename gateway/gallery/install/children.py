"""Short-lived helper processes, which never outlast the code that waits for them."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE

from gateway.environment import child_environment

GRACE_S = 5.0
# Enough for a child's last log lines and the stack traces that follow them.
TAIL_BYTES = 1 << 16


@asynccontextmanager
async def child(command: list[str]) -> AsyncIterator[tuple[asyncio.subprocess.Process, asyncio.Task[str]]]:
    """A process with piped stdin and stdout, and a task that gives the end of its stderr."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=child_environment(os.environ)
    )
    assert process.stderr is not None
    log_tail = asyncio.create_task(_tail(process.stderr))
    try:
        yield process, log_tail
    finally:
        try:
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), GRACE_S)
        finally:
            log_tail.cancel()
            with suppress(ProcessLookupError):
                process.kill()


async def _tail(stream: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await stream.read(65536):
        tail = (tail + chunk)[-TAIL_BYTES:]
    return tail.decode(errors="replace")
