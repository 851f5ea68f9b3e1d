"""Workers as the admin routes show them. Every figure is the worker's own once it has loaded."""

from __future__ import annotations

import math
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from backends.llama.options import switched_on
from gateway.fleet.fallback.optional_paths import PATHS

if TYPE_CHECKING:
    from gateway.fleet.worker import Worker


def placement(worker: Worker) -> dict[str, Any]:
    measured = worker.loaded.placement
    return {
        "gpu_layers": measured.gpu_layers,
        "total_layers": measured.total_layers,
        "devices": [
            {field.name: getattr(device, field.name) for field in device.DESCRIPTOR.fields}
            for device in measured.devices
        ],
        "reason": measured.reason,
        "disabled_paths": _disabled_paths(worker),
    }


def _disabled_paths(worker: Worker) -> list[dict[str, str]]:
    """The optional CPU paths that it runs without, after a crash or by its config."""
    reasons = {
        name: (f"{path.title.capitalize()} is off, since the config has `{name}: false`", "Remove that key")
        for name, path in PATHS.items()
        if not switched_on(worker.model.spec.llama, name)
    }
    reasons |= {each.name: (each.cause, PATHS[each.name].remedy) for each in worker.fallbacks}
    return [
        {"name": name, "cause": cause, "cost": PATHS[name].cost, "remedy": remedy}
        for name, (cause, remedy) in reasons.items()
    ]


def activity(worker: Worker) -> str:
    """What a loaded worker is doing: idle, prefill, decode, or a backend's own word."""
    phases = {req_state.progress()[0] for req_state in worker.requests}
    # A step that holds any prompt tokens is mostly prompt.
    return "prefill" if "prefill" in phases else min(phases - {"queued"} or phases, default="idle")


def warnings(worker: Worker) -> list[str]:
    asked, got = worker.model.spec.llama.context_size, worker.spec.llama.context_size
    shrunk = f"The context is {got} tokens, not {asked}, to fit the free memory; set context_size to choose"
    slower = [
        f"{each.cause}. {PATHS[each.name].cost}. {PATHS[each.name].remedy}" for each in worker.fallbacks
    ]
    return list(dict.fromkeys([*([shrunk] if got < asked else []), *slower, *worker.loaded.warnings]))


def describe(worker: Worker, queued: int) -> dict[str, Any]:
    loaded, spec, process = worker.loaded, worker.spec, worker.process
    loading = worker.loaded_at is None
    left_s = worker.expires_at - time.monotonic()
    return {
        "model": worker.model.name,
        "backend": worker.model.backend,
        "state": "draining" if worker.retired and worker.state == "ready" else worker.state,
        "phase": worker.load_phase if loading else activity(worker),
        "progress": round(worker.load_fraction, 3) if loading else 1.0,
        "pid": process.pid if process else None,
        "node": process.node if process else None,
        "context_size": spec.llama.context_size if loading else loaded.context_size,
        "batch": spec.llama.batch if loading else loaded.batch,
        "threads": loaded.threads or spec.threads,
        "parallel": worker.slots,
        "abilities": list(loaded.abilities),
        "placement": worker.placement,
        "memory_bytes": process.resident_bytes() if process else 0,
        "estimated_bytes": worker.estimate.total_bytes,
        "estimate": asdict(worker.estimate),
        "kv_used": worker.status.kv_used,
        "kv_pool": spec.llama.kv_pool if loading else loaded.kv_pool,
        "active": len(worker.requests),
        "queued": queued,
        "keep_alive_s": None if worker.stays_for_ever else worker.keep_alive_s,
        "expires_at": time.time() + left_s if math.isfinite(left_s) else None,
        "warnings": [*worker.model.warnings, *warnings(worker)],
        "counters": dict(worker.status.counters),
    }
