"""LocalAI's gallery routes."""

from typing import Any

from starlette.responses import JSONResponse, Response

from gateway.api.exchange import Body, Exchange
from gateway.api.routing import Router
from gateway.errors import YardError
from gateway.gallery.entries import read_entry
from gateway.gallery.jobs import Job

router = Router()


class ApplyRequest(Body):
    id: str = ""
    url: str = ""
    name: str = ""
    variant: str = ""
    config_file: dict[str, Any] | str = ""
    overrides: dict[str, Any] = {}  # noqa: RUF012
    files: list[dict[str, Any]] = []  # noqa: RUF012


def _started(exchange: Exchange, job: Job, ignored: list[str]) -> Response:
    status = f"{str(exchange.request.base_url).rstrip('/')}/models/jobs/{job.uuid}"
    return JSONResponse({"uuid": job.uuid, "status": status, **({"ignored": ignored} if ignored else {})})


@router.get("/models/available", access="admin")
async def available(exchange: Exchange) -> Response:
    """The galleries' entries, and whether each runs here. Takes `search` and `limit`."""
    query = exchange.request.query_params
    limit = query.get("limit", "")
    if limit and not (limit.isdecimal() and len(limit) < 10):
        raise YardError("invalid_request", "limit is not a whole number", "Correct it", param="limit")
    found = await exchange.services.gallery.search(
        query.get("search", "")[:500], int(limit) if limit else None
    )
    headers = {"x-total-count": str(found.total), "x-unread-galleries": str(len(found.failures))}
    return JSONResponse(found.entries, headers=headers)


@router.get("/models/galleries", access="admin")
async def galleries(exchange: Exchange) -> Response:
    """The galleries that are searched."""
    from gateway.gallery.shelves import shelves

    return JSONResponse([shelf.describe() for shelf in shelves(exchange.services.settings)])


@router.post("/models/apply", access="admin", body=ApplyRequest)
async def apply(exchange: Exchange) -> Response:
    """Start installing a gallery id, a Hugging Face repository or a definition's URL."""
    body = await exchange.parse(ApplyRequest)
    request = read_entry(body.model_dump(include=set(ApplyRequest.model_fields)), "The request")
    if not (request.id or request.url or request.name):
        raise YardError("invalid_request", "The request names no model", "Give an id or a url", param="id")
    return _started(exchange, exchange.services.gallery.apply(request), body.unknown())


@router.post("/models/delete/{name:path}", access="admin")
async def delete(exchange: Exchange) -> Response:
    """Start deleting a model, and its files that no other model uses."""
    services = exchange.services
    job = services.gallery.start_deleting(exchange.request.path_params["name"], services.fleet.unload)
    return _started(exchange, job, [])


@router.get("/models/jobs", access="admin", polled=True)
async def jobs(exchange: Exchange) -> Response:
    """Every recent job, by its uuid."""
    return JSONResponse({job.uuid: job.describe() for job in exchange.services.gallery.jobs.all()})


@router.get("/models/jobs/{uuid}", access="admin", polled=True)
async def job(exchange: Exchange) -> Response:
    """How far a job is."""
    return JSONResponse(exchange.services.gallery.jobs.find(exchange.request.path_params["uuid"]).describe())


@router.delete("/models/jobs/{uuid}", access="admin")
async def cancel(exchange: Exchange) -> Response:
    """Cancel a job. What it has downloaded is kept for the next try."""
    cancelled = await exchange.services.gallery.jobs.cancel(exchange.request.path_params["uuid"])
    return JSONResponse(cancelled.describe())
