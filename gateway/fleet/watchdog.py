"""Notices a load or a step that has stopped advancing. Each watch returns only when it has."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from gateway.fleet.launch.launcher import Usage

if TYPE_CHECKING:
    from gateway.fleet.worker import Worker

POLL_INTERVAL_S = 0.5
# Less than this is the noise of an allocator, not a load.
GROWTH_BYTES = 256 * 1024


class StallTimer:
    """Time without progress. A pause of the gateway itself, such as a laptop's sleep, does not count."""

    def __init__(self, timeout_s: float) -> None:
        self.interval_s = min(POLL_INTERVAL_S, timeout_s / 4)
        self._timeout_s = timeout_s
        self._stalled_s = 0.0
        self._polled_at = time.monotonic()

    def has_expired(self, advanced: bool) -> bool:
        now = time.monotonic()
        self._stalled_s = 0 if advanced else self._stalled_s + min(now - self._polled_at, 3 * self.interval_s)
        self._polled_at = now
        return self._stalled_s >= self._timeout_s


async def watch_load(worker: Worker, timeout_s: float) -> None:
    """Native code reports nothing while it reads a file, so growth counts too. CPU time does not."""
    timer, peak, reported = StallTimer(timeout_s), Usage(), ("", 0.0)
    while True:
        await asyncio.sleep(timer.interval_s)
        usage = await worker.process.usage() if worker.process else peak
        grew = (
            max(usage.resident_bytes - peak.resident_bytes, usage.read_bytes - peak.read_bytes)
            >= GROWTH_BYTES
        )
        if grew:
            peak = Usage(max(usage.resident_bytes, peak.resident_bytes), usage.read_bytes)
        before, reported = reported, (worker.load_phase, worker.load_fraction)
        if timer.has_expired(grew or reported != before):
            return


async def watch_steps(worker: Worker, timeout_s: float) -> None:
    """Reads the engine's step counter, since a worker can answer calls while its native code hangs."""
    while True:
        # An idle worker is left in peace, so that it uses no CPU.
        await worker.has_work.wait()
        timer = StallTimer(timeout_s)
        while worker.has_work.is_set():
            await asyncio.sleep(timer.interval_s)
            steps = worker.status.steps
            answered = await worker.refresh(timer.interval_s * 2)
            # Without work it may be waiting for a slow reader, but it owes each request an acceptance.
            owes = any(req_state.accepted is None for req_state in worker.requests)
            idle = answered and not worker.status.busy and not owes
            if idle and not worker.requests:
                worker.has_work.clear()
            elif timer.has_expired(idle or worker.status.steps != steps):
                return
