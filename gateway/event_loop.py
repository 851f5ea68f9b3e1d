"""Keeps long work from holding the event loop, and measures how late the loop runs.

A thread is no way out for one long call into C, such as parsing or writing JSON, since it holds the GIL.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Final, TypeVar

# Several tasks may each take a turn before the loop looks at its sockets again.
TURN_S: Final = 0.002
# The loop gives up the GIL at each system call, and by default a busy thread then keeps it for 5 ms.
SWITCH_INTERVAL_S: Final = 0.001
LAG_INTERVAL_S: Final = 0.02
# A large body's objects are gone by then.
POSTPONE_S: Final = 5.0
_NEVER: Final = 1 << 30

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a pause for other tasks whenever making and using them has taken a turn."""
    ends_at = time.monotonic() + TURN_S
    for item in items:
        yield item
        if time.monotonic() > ends_at:
            await asyncio.sleep(0)
            ends_at = time.monotonic() + TURN_S


def postpone_full_collections() -> None:
    """Parsing a large body starts several, each of which visits all its objects without a pause."""
    young, middle, old = gc.get_threshold()
    if old != _NEVER:
        gc.set_threshold(young, middle, _NEVER)
        asyncio.get_running_loop().call_later(POSTPONE_S, gc.set_threshold, young, middle, old)


async def watch_lag(observe: Callable[[float, float], None]) -> None:
    """Tell for ever how late a timer was, and how much of that time this process spent computing."""
    while True:
        started, cpu_before = time.monotonic(), time.process_time()
        await asyncio.sleep(LAG_INTERVAL_S)
        lag_s = max(0, time.monotonic() - started - LAG_INTERVAL_S)
        observe(lag_s, min(lag_s, time.process_time() - cpu_before))
