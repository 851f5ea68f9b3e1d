"""What each key has used of each model: counted in memory, and saved by the minute."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

from gateway.errors import YardError
from gateway.keys import database
from gateway.keys.caller import Caller

FILE_NAME: Final = "usage.sqlite3"
FIGURES: Final = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
# A kill loses what was counted in this time.
SAVE_AFTER_S: Final = 1.0
DAY_S: Final = 86400

# The minute since the epoch, the key, the model, and one of FIGURES.
Counts = Counter[tuple[int, str, str, str]]
Row = dict[str, Any]

_SCHEMA: Final = """CREATE TABLE IF NOT EXISTS usage (
    minute INTEGER, key TEXT, model TEXT, requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER,
    completion_tokens INTEGER, PRIMARY KEY (minute, key, model)) WITHOUT ROWID"""
_ADD: Final = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{figure} = {figure} + excluded.{figure}" for figure in FIGURES
)
_SUM: Final = f"""SELECT key, model, {", ".join(f"sum({figure})" for figure in FIGURES)}
    FROM usage WHERE minute >= ? GROUP BY key, model"""

log = logging.getLogger(__name__)


def read_usage(state_path: Path | None, since: float, unsaved: Counts | None = None) -> list[Row]:
    """A row for each key and model, from the minute that holds the time `since`."""
    first_minute = int(max(0, since) // 60)
    totals: dict[tuple[str, str], dict[str, int]] = {}
    if state_path and database.exists(path := state_path / FILE_NAME):
        with database.transaction(path, _SCHEMA) as connection:
            for key, model, *sums in connection.execute(_SUM, (first_minute,)):
                totals[key, model] = dict(zip(FIGURES, sums, strict=True))
    for (minute, key, model, figure), count in (unsaved or {}).items():
        if minute >= first_minute:
            totals.setdefault((key, model), dict.fromkeys(FIGURES, 0))[figure] += count
    return [{"key": key, "model": model, **totals[key, model]} for key, model in sorted(totals)]


def tokens_by_key(rows: list[Row]) -> Counter[str]:
    """The tokens that count against a quota."""
    tokens = Counter[str]()
    for row in rows:
        tokens[row["key"]] += row["prompt_tokens"] + row["completion_tokens"]
    return tokens


def start_of_day(now: float) -> float:
    return now - now % DAY_S


def _save(state_path: Path, counts: Counts) -> None:
    with database.transaction(state_path / FILE_NAME, _SCHEMA) as connection:
        places = {place[:3] for place in counts}
        connection.executemany(_ADD, [(*at, *(counts[*at, figure] for figure in FIGURES)) for at in places])


class UsageLog:
    """Only the event loop's thread may use it. With no `state_path`, nothing is saved."""

    def __init__(self, state_path: Path | None, now: Callable[[], float] = time.time) -> None:
        self._state_path = state_path
        self._now = now
        self._unsaved = Counts()
        self._lock = asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None
        self._last_error = ""
        self._day = start_of_day(now())
        self._today = Counter[str]()
        try:
            self._today = tokens_by_key(read_usage(state_path, self._day))
        except YardError as error:
            self._report(error)

    def add(self, key: str, model: str, figures: Mapping[str, int]) -> None:
        minute = int(self._now() // 60)
        for figure, count in figures.items():
            self._unsaved[minute, key, model, figure] += count
        used = figures.get("prompt_tokens", 0) + figures.get("completion_tokens", 0)
        self._today[key] = self.tokens_today(key) + used
        self._save_later()

    def tokens_today(self, key: str) -> int:
        if (day := start_of_day(self._now())) != self._day:
            self._day, self._today = day, Counter()
        return self._today[key]

    def check_quota(self, caller: Caller) -> None:
        limit = caller.limits.tokens_per_day
        if limit is not None and (used := self.tokens_today(caller.name)) >= limit:
            raise YardError(
                "quota_exceeded",
                f"The key {caller.name!r} has used {used:,} tokens today, and its limit is {limit:,}",
                "Wait until 00:00 UTC, or ask an admin for a key with a higher limit",
                retry_after_s=max(1, math.ceil(self._day + DAY_S - self._now())),
            )

    async def rows(self, last_s: float = math.inf) -> list[Row]:
        async with self._lock:
            since = self._now() - last_s
            return await asyncio.to_thread(read_usage, self._state_path, since, self._unsaved.copy())

    async def save(self) -> None:
        """What cannot be saved is kept for the next try."""
        async with self._lock:
            if not (self._unsaved and self._state_path):
                return
            counts, self._unsaved = self._unsaved, Counts()
            try:
                await asyncio.to_thread(_save, self._state_path, counts)
                self._last_error = ""
            except YardError as error:
                self._unsaved.update(counts)
                self._report(error)
                self._save_later()

    def _save_later(self) -> None:
        if self._saver is None and self._state_path:
            self._saver = asyncio.create_task(self._save_soon())

    async def _save_soon(self) -> None:
        await asyncio.sleep(SAVE_AFTER_S)
        self._saver = None
        await self.save()

    def _report(self, error: YardError) -> None:
        if str(error) != self._last_error:
            self._last_error = str(error)
            log.error("The usage is counted only in memory. %s", error)
