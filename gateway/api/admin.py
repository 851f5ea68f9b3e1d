"""Health, metrics, and the routes that inspect and control the workers."""

import asyncio

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse, Response

from gateway.api.common.dispatch import resolve_model
from gateway.api.common.since import since_s
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.errors import YardError
from gateway.listing import list_models

router = Router()


@router.get("/healthz", access="public", polled=True)
async def health(context: RequestContext) -> Response:
    """200 while the gateway runs."""
    return JSONResponse({"status": "ok"})


@router.get("/readyz", access="public", polled=True)
async def readiness(context: RequestContext) -> Response:
    """503 until the preload has ended, then 200."""
    gallery = context.services.gallery
    # This route is public and a failure's text can hold URLs, so that text is only at /admin/preload.
    status = {"status": "ready" if gallery.ready else "preloading", "failed_preloads": len(gallery.failures)}
    return JSONResponse(status, 200 if gallery.ready else 503)


@router.get("/metrics", polled=True)
async def metrics(context: RequestContext) -> Response:
    """Prometheus metrics."""
    services = context.services
    if context.caller.limits.models and not context.caller.manages:
        raise YardError("forbidden", "The metrics name every model", "Send a key that is not limited to some")
    # The work of an alias or a preset counts under its worker's model.
    models = [model.name for model in await services.models() if not model.alias_of]
    await services.fleet.refresh()
    workers, queue_depths = services.fleet.workers(), services.fleet.queue_depths()
    text = await asyncio.to_thread(services.metrics.render, models, workers, queue_depths)
    return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})


@router.get("/admin/preload", access="admin")
async def preload(context: RequestContext) -> Response:
    """Whether the preload has ended, and why any entry failed."""
    gallery = context.services.gallery
    return JSONResponse({"ready": gallery.ready, "failures": gallery.failures})


@router.get("/admin/workers", access="admin", polled=True)
async def workers(context: RequestContext) -> Response:
    """The workers, with their measured placement."""
    return JSONResponse(await context.services.workers())


@router.get("/admin/devices", access="admin", polled=True)
async def devices(context: RequestContext) -> Response:
    """The memory of the machine and of each GPU, and what each model holds of it."""
    return JSONResponse(context.services.fleet.devices())


@router.get("/admin/history", access="admin", polled=True)
async def history(context: RequestContext) -> Response:
    """Speed, cache hits and queue length over the last hour, or over `since`, such as 5m."""
    return JSONResponse(context.services.fleet.history.describe(since_s(context)))


@router.get("/admin/requests", access="admin", polled=True)
async def requests(context: RequestContext) -> Response:
    """The requests in flight."""
    await context.services.fleet.refresh()
    return JSONResponse(context.services.fleet.requests())


@router.get("/admin/requests/recent", access="admin", polled=True)
async def recent_requests(context: RequestContext) -> Response:
    """The last requests to end, with their times."""
    return JSONResponse(context.services.fleet.recent())


@router.delete("/admin/requests/{id}", access="admin")
async def cancel_request(context: RequestContext) -> Response:
    """Cancel a request."""
    request_id = context.request.path_params["id"]
    if not context.services.fleet.cancel(request_id):
        cause = f"No request {request_id[:128]!r} is in flight"
        raise YardError("not_found", cause, "It may have ended; /admin/requests lists those that have not")
    return JSONResponse({"id": request_id, "cancelled": True})


@router.get("/admin/crashes", access="admin", polled=True)
async def crashes(context: RequestContext) -> Response:
    """The crash reports, newest first."""
    return JSONResponse(await asyncio.to_thread(context.services.fleet.crashes))


@router.get("/admin/models", access="admin", polled=True)
async def models(context: RequestContext) -> Response:
    """Every model, broken ones included."""
    return JSONResponse(await asyncio.to_thread(list_models, context.services.catalog))


@router.post("/admin/models/{name:path}/load", access="admin")
async def load_model(context: RequestContext) -> Response:
    """Load a model, and answer when it is ready."""
    model = await resolve_model(context, context.request.path_params["name"])
    await context.services.fleet.load(model)
    return JSONResponse({"model": model.name, "loaded": True})


@router.post("/admin/models/{name:path}/unload", access="admin")
async def unload_model(context: RequestContext) -> Response:
    """Unload a model once its running requests have ended."""
    name = context.request.path_params["name"]
    return JSONResponse({"model": name, "was_loaded": await context.services.unload(name)})


@router.get("/admin/models/{name:path}", access="admin", polled=True)
async def model_config(context: RequestContext) -> Response:
    """The values in effect, where each came from, and what was ignored."""
    model = await context.services.find(context.request.path_params["name"])
    shown = model.preset or model
    config, sources = dict(shown.config), dict(shown.sources)
    warnings = [*model.preset_warnings, *model.warnings]
    for worker in await context.services.workers():
        if worker["model"] == model.name:
            warnings += worker["warnings"]
    context_size = context.services.fleet.context_size(model)
    if model.context_is_default and context_size not in (None, config.get("context_size")):
        config["context_size"], sources["context_size"] = context_size, "free memory"
    return JSONResponse({"config": config, "sources": sources, "warnings": list(dict.fromkeys(warnings))})
