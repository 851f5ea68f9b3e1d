"""Asks llama.cpp, in a child process, whether it accepts a file's header."""

import asyncio
import json
from pathlib import Path

from backends.protocol import worker_pb2 as pb
from gateway.errors import YardError
from gateway.fleet.memory.gpu import PROBE
from gateway.gallery.install.children import child


async def llama_refusal(weights: Path, timeout_s: float) -> tuple[str, str] | None:
    """The cause and the remedy, if it would not load. Raises YardError if the child dies or hangs."""
    try:
        async with asyncio.timeout(timeout_s), child(list(PROBE)) as (process, _):
            assert process.stdin and process.stdout
            process.stdin.write(pb.ModelSpec(weights=str(weights)).SerializeToString())
            process.stdin.close()
            refusal = json.loads((await process.stdout.read()).splitlines()[-1])["refusal"]
    except (TimeoutError, ValueError, LookupError):
        cause = "llama.cpp crashed or hung while it read the weights, so they may not load"
        raise YardError("worker_crashed", cause, "Run `llamayard doctor`") from None
    return (refusal[0], refusal[1]) if refusal else None
