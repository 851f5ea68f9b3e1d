"""/api/tags, /api/show, /api/ps and /api/version."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, Final

from starlette.responses import Response

from gateway.api.common.listing import chat_template, modified_s, size_bytes, timestamp
from gateway.api.common.visible import visible_models, visible_workers
from gateway.api.common.wire import Json, json_response
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.ollama.common import FOREVER_S, NamedModel, idle_receipt, look_up, ollama_error, tagged
from gateway.catalog import Model
from gateway.event_loop import paced

# Clients enable features by this number, so it is the Ollama version that we follow, not our own.
API_VERSION: Final = "0.33.0"

_CAPABILITIES: Final = {
    "completion": "completion",
    "tools": "tools",
    "infill": "insert",
    "vision": "vision",
    "embeddings": "embedding",
    "thinking": "thinking",
}
_CHAT_TEMPLATE: Final = "tokenizer.chat_template"

router = Router(errors=ollama_error)


class ShowRequest(NamedModel):
    verbose: bool = False


@router.get("/api/version", polled=True)
async def version(context: RequestContext) -> Response:
    """Give the version of Ollama's API that this server follows, and its own."""
    return json_response({"version": API_VERSION, "llamayard_version": metadata.version("llamayard")})


@router.get("/api/tags", polled=True)
async def tags(context: RequestContext) -> Response:
    """List the models, newest first."""
    entries = [
        _identity(model.name, model) | _summary(model) | {"size": size_bytes(model)}
        async for model in paced(await visible_models(context))
    ]
    return json_response({"models": sorted(entries, key=lambda entry: entry["modified_at"], reverse=True)})


@router.post("/api/show", body=ShowRequest)
async def show(context: RequestContext) -> Response:
    """Describe a model from its config and its weights' header."""
    body = await context.parse(ShowRequest)
    model = await look_up(context, body.named())
    header = model.facts.metadata if model.facts else {}
    info = {key: value for key, value in header.items() if not key.startswith(_CHAT_TEMPLATE)}
    if model.facts:
        info["general.parameter_count"] = model.facts.parameter_count
    context_size = context.services.fleet.context_size(model)
    values = _parameters(model, context_size)
    parameters = [f"{name:<30} {json.dumps(value, ensure_ascii=False)}" for name, value in values]
    modelfile = [f"FROM {model.spec.weights_name}", *(f"PARAMETER {line}" for line in parameters)]
    system = (model.preset or model).config.get("system_prompt", "")
    modelfile += [f'SYSTEM """{system}"""'] if system else []
    described = {
        "system": system,
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(parameters),
        "template": chat_template(model),
        "license": str(header.get("general.license", "")),
        "model_info": info,
        "max_model_len": context_size,
        "llamayard": idle_receipt(context, body.unknown() + ["verbose"] * body.verbose),
    }
    return json_response(described | _summary(model))


@router.get("/api/ps", polled=True)
async def running(context: RequestContext) -> Response:
    """List the loaded models with the memory that they hold, latest expiry first."""
    models = {model.name: model for model in await visible_models(context)}
    replicas: dict[str, list[Json]] = {}
    for worker in visible_workers(context):
        if worker["state"] != "loading":
            replicas.setdefault(worker["model"], []).append(worker)
    entries = [_loaded(name, models.get(name), workers) for name, workers in replicas.items()]
    return json_response({"models": sorted(entries, key=lambda entry: entry["expires_at"], reverse=True)})


def _loaded(name: str, model: Model | None, workers: Sequence[Json]) -> Json:
    """`model` is None for a worker that has outlived its config."""
    return _identity(name, model) | {
        "size": sum(_allocated_bytes(w, gpus_only=False) or w["memory_bytes"] for w in workers),
        "size_vram": sum(_allocated_bytes(worker, gpus_only=True) for worker in workers),
        "details": _details(model) if model else {},
        "expires_at": timestamp(max(map(_expiry_s, workers))),
        "context_length": workers[-1]["context_size"],
    }


def _allocated_bytes(worker: Json, *, gpus_only: bool) -> int:
    return sum(
        device["weights_bytes"] + device["kv_bytes"] + device["compute_bytes"]
        for device in (worker["placement"] or {}).get("devices", ())
        if not (gpus_only and device["name"].startswith("CPU"))
    )


def _expiry_s(worker: Json) -> float:
    """A busy worker's keep-alive starts when its work ends, so this is its earliest possible expiry."""
    if worker["state"] != "ready":
        return time.time()
    kept_s = math.inf if worker["keep_alive_s"] is None else worker["keep_alive_s"]
    return worker["expires_at"] or time.time() + min(kept_s, FOREVER_S)


def _identity(name: str, model: Model | None) -> Json:
    # Hashing the weights would take minutes. The fingerprint also changes with the weights or the config.
    preset = repr(model.preset.config) if model and model.preset else ""
    digest = hashlib.sha256((model.fingerprint + preset if model else name).encode()).hexdigest()
    return {"name": tagged(name), "model": tagged(name), "digest": digest}


def _summary(model: Model) -> Json:
    return {
        "modified_at": timestamp(modified_s(model)),
        "details": _details(model),
        "capabilities": [theirs for ours, theirs in _CAPABILITIES.items() if ours in model.abilities],
    }


def _details(model: Model) -> Json:
    facts = model.facts
    family = facts.architecture if facts else model.backend
    details: Json = {
        "parent_model": tagged(model.preset.base) if model.preset else "",
        "format": model.weights.suffix.lstrip(".").lower() if model.weights else "",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": "",
    }
    if facts:
        details |= {"format": "gguf", "quantization_level": facts.file_type}
        details["parameter_size"] = _count_text(facts.parameter_count)
        details |= {key: facts.number(key) for key in ("context_length", "embedding_length")}
    return details


def _count_text(count: int) -> str:
    for unit, size, decimals in (("B", 1e9, 1), ("M", 1e6, 2), ("K", 1e3, 0)):
        if count >= size:
            return f"{count / size:.{decimals}f}{unit}"
    return str(count)


def _parameters(model: Model, context_size: int | None) -> Iterator[tuple[str, Any]]:
    if context_size:
        yield "num_ctx", context_size
    if "completion" not in model.abilities:
        return
    for field, value in model.sampling.ListFields():
        if field.name == "stop":
            yield from (("stop", stop) for stop in value)
        elif isinstance(value, int | float):
            yield "num_predict" if field.name == "max_tokens" else field.name, round(value, 6)
