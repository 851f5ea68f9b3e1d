"""Prometheus metrics. Labels hold only model names from the catalog and words from fixed tables."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from gateway.errors import STATUS
from gateway.fleet.crashes.diagnosis import DIAGNOSES

OUTCOMES = ("ok", "cancelled", *STATUS)
TOKEN_KINDS = ("prompt", "cached", "generated")
EVICTION_REASONS = ("idle", "room", "changed", "unloaded")
FIRST_TOKEN_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
TOKEN_BUCKETS_S = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)
LAG_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
# A model has some eighty series. In a larger folder, only the models that were asked for get theirs.
MAX_UNUSED_MODELS = 100


class Metrics:
    """Turns the fleet's events into metrics. It implements the fleet's `Observer` protocol."""

    def __init__(self) -> None:
        # Otherwise each counter gets a `_created` series that holds only its creation time.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = self._counter("requests", "Requests that reached a model", "outcome")
        self._tokens = self._counter("tokens", "Tokens; the cached ones are part of the prompt ones", "kind")
        self._loads = self._counter("loads", "Workers that finished loading")
        self._evictions = self._counter("evictions", "Workers that the server stopped", "reason")
        self._crashes = self._counter("crashes", "Workers that exited unasked or stalled", "cause")
        self._first_token = self._histogram(
            "time_to_first_token", "From arrival, queue and load included", FIRST_TOKEN_BUCKETS_S
        )
        self._token = self._histogram("time_per_token", "A request's mean after its first", TOKEN_BUCKETS_S)
        lag = Histogram(
            "llamayard_event_loop_lag_seconds",
            "How late the gateway's event loop ran a timer",
            ["clock"],
            buckets=LAG_BUCKETS_S,
            registry=self._registry,
        )
        self._wall_lag, self._cpu_lag = lag.labels("wall"), lag.labels("cpu")
        self._rendering = threading.Lock()
        self._known_models: set[str] = set()
        # Finding a series by its labels takes longer than counting in it.
        self._series = cache(Counter.labels)
        self._queue_depth = self._gauge("queue_depth", "Requests that wait for a worker or a slot")
        self._worker_gauges = {
            "active": self._gauge("active_requests", "Requests being served"),
            "kv_used": self._gauge("kv_used_tokens", "KV cells in use, cached prefixes included"),
            "kv_pool": self._gauge("kv_pool_tokens", "KV cells in all"),
            "memory_bytes": self._gauge("worker_memory_bytes", "Resident memory of the workers"),
        }

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"llamayard_{name}", meaning, ["model", *labels], registry=self._registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"llamayard_{name}", meaning, ["model"], registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(
            f"llamayard_{name}_seconds", meaning, ["model"], buckets=buckets, registry=self._registry
        )

    def request_ended(self, record: Mapping[str, Any]) -> None:
        model, generated = record["model"], record["completion_tokens"]
        self._series(self._requests, model, record["outcome"]).inc()
        self._series(self._tokens, model, "prompt").inc(record["prompt_tokens"])
        self._series(self._tokens, model, "cached").inc(record["cached_tokens"])
        self._series(self._tokens, model, "generated").inc(generated)
        if generated and record.get("first_token_ms") is not None:
            self._first_token.labels(model).observe(record["first_token_ms"] / 1000)
        if generated > 1 and record["decode_ms"] and record["outcome"] == "ok":
            self._token.labels(model).observe(record["decode_ms"] / 1000 / (generated - 1))

    def worker_loaded(self, model_name: str) -> None:
        self._loads.labels(model_name).inc()

    def worker_evicted(self, model_name: str, reason: str) -> None:
        self._evictions.labels(model_name, reason).inc()

    def worker_crashed(self, model_name: str, diagnosis_key: str) -> None:
        self._crashes.labels(model_name, diagnosis_key).inc()

    def loop_lagged(self, wall_s: float, cpu_s: float) -> None:
        self._wall_lag.observe(wall_s)
        self._cpu_lag.observe(cpu_s)

    def _start_at_zero(self, model: str) -> None:
        """Prometheus's `rate` and `increase` miss the first event of a series that appears with it."""
        for metric in (self._loads, self._first_token, self._token):
            metric.labels(model)
        for counter, values in (
            (self._requests, OUTCOMES),
            (self._tokens, TOKEN_KINDS),
            (self._evictions, EVICTION_REASONS),
            (self._crashes, sorted(DIAGNOSES)),
        ):
            for value in values:
                counter.labels(model, value)
        self._known_models.add(model)

    def render(
        self,
        models: Sequence[str],
        workers: Sequence[Mapping[str, Any]],
        queue_depths: Mapping[str, int],
    ) -> bytes:
        """The exposition text, with the gauges set from the fleet's state. Any thread may call it."""
        if len(models) > MAX_UNUSED_MODELS:
            models = [model for model in models if model in queue_depths]
        with self._rendering:
            self._update(models, workers, queue_depths)
            return generate_latest(self._registry)

    def _update(
        self, models: Sequence[str], workers: Sequence[Mapping[str, Any]], queue_depths: Mapping[str, int]
    ) -> None:
        for model in set(models) - self._known_models:
            self._start_at_zero(model)
        for gauge in (self._queue_depth, *self._worker_gauges.values()):
            gauge.clear()
            for model in models:
                gauge.labels(model).set(0)
        for worker in workers:
            for field, gauge in self._worker_gauges.items():
                gauge.labels(worker["model"]).inc(worker.get(field) or 0)
        for model, depth in queue_depths.items():
            self._queue_depth.labels(model).set(depth)
