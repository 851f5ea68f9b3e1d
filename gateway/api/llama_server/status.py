"""/health, /props and /lora-adapters."""

from importlib import metadata
from pathlib import Path

from starlette.responses import JSONResponse, Response

from gateway.api.common.dispatch import first_able
from gateway.api.common.listing import chat_template
from gateway.api.common.visible import find_visible
from gateway.api.common.wire import json_response
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.llama_server.errors import llama_server_error
from gateway.api.llama_server.reply import generation_settings
from gateway.catalog import Model

router = Router(errors=llama_server_error)


@router.get("/health", "/v1/health", access="public", polled=True)
async def health(context: RequestContext) -> Response:
    """503 until the preload has ended, then 200."""
    if context.services.gallery.ready:
        return json_response({"status": "ok"})
    return JSONResponse(
        {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}, 503
    )


@router.get("/props", polled=True)
async def properties(context: RequestContext) -> Response:
    """Describe the model that `?model=` names, or else the first that completes text, without loading it."""
    services = context.services
    model = await _asked_model(context)
    ready = [w for w in services.fleet.workers() if w["model"] == model.name and w["state"] == "ready"]
    defaults = {
        "n_ctx": services.fleet.context_size(model),
        "params": generation_settings(model.sampling),
    }
    return json_response(
        {
            "default_generation_settings": defaults,
            "total_slots": sum(w["parallel"] for w in ready) or (model.spec.parallel or 1) * model.replicas,
            "model_alias": model.name,
            # Any key may call this route, so the folder stays private.
            "model_path": model.weights.name if model.weights else "",
            "chat_template": chat_template(model),
            "modalities": {"vision": "vision" in model.abilities, "audio": False},
            "build_info": f"llamayard {metadata.version('llamayard')}",
            "is_sleeping": not ready,
        }
    )


@router.get("/lora-adapters", polled=True)
async def lora_adapters(context: RequestContext) -> Response:
    """List the adapters that a request's `lora` may choose from, without loading the model."""
    model = await _asked_model(context)
    return JSONResponse(
        [
            {"id": index, "path": Path(adapter.path).name, "scale": round(adapter.scale, 6)}
            for index, adapter in enumerate(model.spec.llama.adapters)
        ]
    )


async def _asked_model(context: RequestContext) -> Model:
    name = context.request.query_params.get("model")
    return await find_visible(context, name or await first_able(context, "completion"))
