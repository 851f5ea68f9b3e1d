"""LocalAI's gallery routes, and those that import models."""

import asyncio
from typing import TYPE_CHECKING, Any

from pydantic import Field
from starlette.responses import JSONResponse, Response

from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.catalog.config.entries import read_entry
from gateway.catalog.location import folder_id
from gateway.errors import YardError
from gateway.gallery.jobs import Job

if TYPE_CHECKING:
    from gateway.gallery.search import Found

router = Router()


class ApplyRequest(Body):
    id: str = ""
    url: str = ""
    name: str = ""
    variant: str = ""
    config_file: dict[str, Any] | str = ""
    overrides: dict[str, Any] = {}  # noqa: RUF012
    files: list[dict[str, Any]] = []  # noqa: RUF012


class ImportRequest(Body):
    id: str = Field(min_length=1, max_length=1024)
    name: str = ""


def _started(context: RequestContext, job: Job, ignored: list[str]) -> Response:
    status = f"{str(context.request.base_url).rstrip('/')}/models/jobs/{job.uuid}"
    return JSONResponse({"uuid": job.uuid, "status": status, **({"ignored": ignored} if ignored else {})})


@router.get("/admin/folder", access="admin", polled=True)
async def models_folder(context: RequestContext) -> Response:
    """The folder that models are installed in, and an id by which a command here can recognise it."""
    path = context.services.settings.models_path
    return JSONResponse({"models_path": str(path), "id": await asyncio.to_thread(folder_id, path)})


async def _search(context: RequestContext) -> "Found":
    query = context.request.query_params
    limit = query.get("limit", "")
    if limit and not (limit.isdecimal() and len(limit) < 10):
        raise YardError("invalid_request", "limit is not a whole number", "Correct it", param="limit")
    return await context.services.gallery.search(query.get("search", "")[:500], int(limit) if limit else None)


@router.get("/admin/gallery", access="admin", polled=True)
async def search(context: RequestContext) -> Response:
    """As /models/available, with the reason why each gallery that is missing could not be read."""
    found = await _search(context)
    failures = [str(failure) for failure in found.failures]
    return JSONResponse({"entries": found.entries, "total": found.total, "failures": failures})


@router.get("/models/available", access="admin")
async def available(context: RequestContext) -> Response:
    """The galleries' entries, and whether each runs here. Takes `search` and `limit`."""
    found = await _search(context)
    headers = {"x-total-count": str(found.total), "x-unread-galleries": str(len(found.failures))}
    return JSONResponse(found.entries, headers=headers)


@router.get("/models/galleries", access="admin")
async def galleries(context: RequestContext) -> Response:
    """The galleries that are searched."""
    from gateway.gallery.resolve.sources import configured

    return JSONResponse([source.describe() for source in configured(context.services.settings)])


@router.post("/models/apply", access="admin", body=ApplyRequest)
async def apply(context: RequestContext) -> Response:
    """Start installing a gallery id, a Hugging Face repository or a definition's URL."""
    body = await context.parse(ApplyRequest)
    request = read_entry(body.model_dump(include=set(ApplyRequest.model_fields)), "The request")
    if not (request.id or request.url or request.name):
        raise YardError("invalid_request", "The request names no model", "Give an id or a url", param="id")
    return _started(context, context.services.gallery.apply(request), body.unknown())


@router.get("/admin/imports", access="admin")
async def importable(context: RequestContext) -> Response:
    """The models in Ollama, LM Studio and the Hugging Face cache on the server's machine."""
    return JSONResponse(await context.services.gallery.importable())


@router.post("/admin/imports", access="admin", body=ImportRequest)
async def start_import(context: RequestContext) -> Response:
    """Start importing one of those models, by its id or its name."""
    body = await context.parse(ImportRequest)
    job = await context.services.gallery.start_importing(body.id, body.name)
    return _started(context, job, body.unknown())


@router.post("/models/delete/{name:path}", access="admin")
async def delete(context: RequestContext) -> Response:
    """Start deleting a model, and its files that no other model uses."""
    services = context.services
    job = services.gallery.start_deleting(context.request.path_params["name"], services.fleet.unload)
    return _started(context, job, [])


@router.get("/models/jobs", access="admin", polled=True)
async def jobs(context: RequestContext) -> Response:
    """Every recent job, by its uuid."""
    return JSONResponse({job.uuid: job.describe() for job in context.services.gallery.jobs.all()})


@router.get("/models/jobs/{uuid}", access="admin", polled=True)
async def job(context: RequestContext) -> Response:
    """How far a job is."""
    return JSONResponse(context.services.gallery.jobs.find(context.request.path_params["uuid"]).describe())


@router.delete("/models/jobs/{uuid}", access="admin")
async def cancel(context: RequestContext) -> Response:
    """Cancel a job. What it has downloaded is kept for the next try."""
    cancelled = await context.services.gallery.jobs.cancel(context.request.path_params["uuid"])
    return JSONResponse(cancelled.describe())
