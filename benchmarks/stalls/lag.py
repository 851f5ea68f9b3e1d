"""Reads the event loop's lag from a gateway's metrics."""

import re
from collections import Counter
from typing import Final

import httpx

MAX_LAG_S: Final = 0.1
_BUCKET: Final = re.compile(r'llamayard_event_loop_lag_seconds_bucket\{clock="(\w+)",le="(.+)"\} (\S+)')

Counts = Counter[tuple[str, float]]


def lag_counts(http: httpx.Client) -> Counts:
    """For each clock and bound, how many measurements were within it."""
    buckets = _BUCKET.findall(http.get("/metrics").raise_for_status().text)
    return Counter({(clock, float(bound)): int(float(count)) for clock, bound, count in buckets})


def longest_lag(counts: Counts) -> dict[str, float]:
    """For each clock, the least bound that holds every measurement."""
    ordered = sorted(counts, key=lambda key: (counts[key], -key[1]))
    return dict(ordered)
