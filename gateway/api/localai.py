"""LocalAI's own routes for the server and its backends."""

from importlib import metadata
from typing import Any

from starlette.responses import JSONResponse, Response

from gateway.api.common.visible import visible_workers
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.catalog.backends import available
from gateway.errors import YardError

NOT_READY, BUSY, READY = 0, 1, 2

router = Router()


class BackendRequest(Body):
    model: str


async def _model_name(context: RequestContext) -> str:
    return context.request.query_params.get("model") or (await context.parse(BackendRequest)).model


def _not_loaded(name: str) -> YardError:
    return YardError(
        "not_found", f"{name!r} is not loaded", "/system lists the models that are", param="model"
    )


def _state(worker: dict[str, Any]) -> int:
    if worker["state"] not in ("ready", "draining"):
        return NOT_READY
    return BUSY if worker["active"] else READY


@router.get("/backend/monitor", "/v1/backend/monitor", access="admin")
async def monitor(context: RequestContext) -> Response:
    """The state and memory of a model's worker."""
    name = (await context.services.find(await _model_name(context))).name
    workers = [worker for worker in context.services.fleet.workers() if worker["model"] == name]
    if not workers:
        raise _not_loaded(name)
    resident = sum(worker["memory_bytes"] or 0 for worker in workers)
    return JSONResponse(
        {"state": _state(workers[0]), "memory": {"total": resident, "breakdown": {"rss": resident}}}
    )


@router.post("/backend/shutdown", "/v1/backend/shutdown", access="admin", body=BackendRequest)
async def shutdown(context: RequestContext) -> Response:
    """Unload a model."""
    name = await _model_name(context)
    if not await context.services.unload(name):
        raise _not_loaded(name)
    return JSONResponse({"message": f"{name} is unloaded"})


@router.get("/system")
async def system(context: RequestContext) -> Response:
    """The installed backends and the loaded models."""
    services = context.services
    loaded = {
        worker["model"]: worker["backend"]
        for worker in visible_workers(context)
        if worker["state"] == "ready"
    }
    models = [{"id": name, "backend": backend} for name, backend in loaded.items()]
    return JSONResponse({"backends": available(services.settings), "loaded_models": models})


@router.get("/version")
async def version(context: RequestContext) -> Response:
    """The server's version."""
    return JSONResponse({"version": metadata.version("llamayard")})
