"""Workers as the admin routes show them. Once a worker has loaded, every figure is one that it reported."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from backends.llama.options import switched_on
from backends.protocol import worker_pb2 as pb
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet.fallback.optional_paths import PATHS
from gateway.fleet.fallback.store import Fallback
from gateway.fleet.snapshot import WorkerSnapshot


def placement(model: Model, measured: pb.Placement, fallbacks: Iterable[Fallback]) -> dict[str, Any]:
    return {
        "gpu_layers": measured.gpu_layers,
        "total_layers": measured.total_layers,
        "devices": [
            {field.name: getattr(device, field.name) for field in device.DESCRIPTOR.fields}
            for device in measured.devices
        ],
        "n_cpu_moe": measured.n_cpu_moe,
        "given_up": [{"key": each.key, "wanted": each.wanted, "got": each.got} for each in measured.given_up],
        "reason": measured.reason,
        "disabled_paths": _disabled_paths(model, fallbacks),
    }


def _disabled_paths(model: Model, fallbacks: Iterable[Fallback]) -> list[dict[str, str]]:
    """The optional CPU paths that it runs without, after a crash or by its config."""
    reasons = {
        name: (f"{path.title.capitalize()} is off, since the config has `{name}: false`", "Remove that key")
        for name, path in PATHS.items()
        if not switched_on(model.spec.llama, name)
    }
    reasons |= {each.name: (each.cause, PATHS[each.name].remedy) for each in fallbacks}
    return [
        {"name": name, "cause": cause, "cost": PATHS[name].cost, "remedy": remedy}
        for name, (cause, remedy) in reasons.items()
    ]


def given_up(worker: WorkerSnapshot) -> list[dict[str, Any]]:
    """What the gateway lowered to fit the memory, and then the worker to fit its GPUs."""
    asked, started = worker.model.spec, worker.spec
    changes = {
        key: {"key": key, "wanted": wanted, "got": got}
        for key, wanted, got in (
            ("context_size", asked.llama.context_size, started.llama.context_size),
            ("parallel", asked.parallel, started.parallel),
        )
        if got < wanted
    }
    for each in worker.loaded.placement.given_up:
        changes.setdefault(each.key, {"key": each.key, "wanted": each.wanted})["got"] = each.got
    return list(changes.values())


def warnings(worker: WorkerSnapshot) -> list[str]:
    fitted = [each.got for each in worker.loaded.placement.given_up if each.key == "context_size"]
    asked, got = worker.model.spec.llama.context_size, min([worker.spec.llama.context_size, *fitted])
    shrunk = f"The context is {got} tokens, not {asked}, to fit the free memory; set context_size to choose"
    slower = [
        f"{each.cause}. {PATHS[each.name].cost}. {PATHS[each.name].remedy}" for each in worker.fallbacks
    ]
    return list(dict.fromkeys([*([shrunk] if got < asked else []), *slower, *worker.loaded.warnings]))


def _config_state(loaded: Model, config: Model | YardError) -> str:
    if isinstance(config, YardError):
        return "removed" if config.code == "model_not_found" else "broken"
    if config.name != loaded.name:
        return "removed"
    return "current" if config.fingerprint == loaded.fingerprint else "changed"


def describe(worker: WorkerSnapshot, queued: int, config: Model | YardError) -> dict[str, Any]:
    """`config` is the model as its files stand now. The warnings of an earlier version are left out."""
    config_state = _config_state(worker.model, config)
    of_config = config.warnings if isinstance(config, Model) and config_state != "removed" else ()
    loaded, spec = worker.loaded, worker.spec
    loading = not worker.has_loaded
    left_s, attention = worker.expires_in_s, worker.status.cpu_attention
    return {
        "model": worker.model.name,
        "backend": worker.model.backend,
        "state": "draining" if worker.is_retired and worker.state == "ready" else worker.state,
        "phase": worker.load_phase if loading else worker.activity,
        "progress": round(worker.load_fraction, 3) if loading else 1.0,
        "pid": worker.pid,
        "node": worker.node,
        "context_size": spec.llama.context_size if loading else loaded.context_size,
        "batch": spec.llama.batch if loading else loaded.batch,
        "threads": loaded.threads or spec.threads,
        "threads_in_use": worker.status.threads or None,
        "parallel": worker.slots,
        "abilities": list(loaded.abilities),
        "placement": worker.placement,
        "given_up": given_up(worker),
        "cpu_attention": {"kernel": attention.kernel, "reason": attention.reason}
        if attention.kernel
        else None,
        "memory_bytes": worker.memory_bytes,
        "estimated_bytes": worker.estimate.total_bytes,
        "estimate": asdict(worker.estimate),
        "kv_used": worker.status.kv_used,
        "kv_pool": spec.llama.kv_pool if loading else loaded.kv_pool,
        "active": worker.active_requests,
        "queued": queued,
        "keep_alive_s": worker.keep_alive_s,
        "expires_at": time.time() + left_s if math.isfinite(left_s) else None,
        "config_state": config_state,
        "warnings": [*of_config, *(warnings(worker) if config_state == "current" else ())],
        "counters": dict(worker.status.counters),
    }
