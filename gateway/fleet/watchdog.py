"""Detects a load or a step that has stalled. Each watch returns only when it has found a stall."""

import asyncio
import time
from typing import Literal, Protocol

from gateway.fleet.launch.launcher import Process, Usage

POLL_INTERVAL_S = 0.5
# Growth below this is the allocator's noise, and does not show that a load is advancing.
GROWTH_BYTES = 256 * 1024

# "stuck" describes one poll. It becomes a stall only if it lasts for the whole timeout.
Health = Literal["idle", "advancing", "stuck"]


class Watched(Protocol):
    """What the watchdog needs of a worker."""

    process: Process | None
    load_phase: str
    load_fraction: float

    async def wait_for_work(self) -> None: ...

    async def poll(self, timeout_s: float) -> Health:
        """Read the engine's step counter, since a worker can answer calls while its native code hangs."""


class StallTimer:
    """Counts the time without progress. A pause of the gateway, such as a laptop's sleep, is left out."""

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


async def watch_load(worker: Watched, timeout_s: float) -> None:
    """Native code is silent while it reads, so growth of memory or of bytes read counts as progress too."""
    timer, peak, reported = StallTimer(timeout_s), Usage(), ("", 0.0)
    while True:
        await asyncio.sleep(timer.interval_s)
        usage = await worker.process.usage() if worker.process else peak
        # CPU time does not count, since a hung load may spin.
        grew = (
            max(usage.resident_bytes - peak.resident_bytes, usage.read_bytes - peak.read_bytes)
            >= GROWTH_BYTES
        )
        if grew:
            peak = Usage(max(usage.resident_bytes, peak.resident_bytes), usage.read_bytes)
        before, reported = reported, (worker.load_phase, worker.load_fraction)
        if timer.has_expired(grew or reported != before):
            return


async def watch_steps(worker: Watched, timeout_s: float) -> None:
    while True:
        # An idle worker is not polled, so that it uses no CPU.
        await worker.wait_for_work()
        timer = StallTimer(timeout_s)
        while True:
            await asyncio.sleep(timer.interval_s)
            health = await worker.poll(timer.interval_s * 2)
            if health == "idle":
                break
            if timer.has_expired(advanced=health == "advancing"):
                return
