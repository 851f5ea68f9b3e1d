"""Named keys and their usage: the routes of an admin, and those by which a key asks about itself."""

import asyncio
import hashlib
from dataclasses import asdict
from typing import Any

from starlette.responses import JSONResponse, Response

from gateway.api.common.fields import invalid
from gateway.api.common.since import since_s
from gateway.api.common.visible import visible_models
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.errors import YardError
from gateway.fleet.fleet import RECENT_REQUESTS
from gateway.keys.caller import Limits
from gateway.keys.store import KeyStore
from gateway.listing import public_row

router = Router()


class KeyRequest(Body):
    name: str
    admin: bool = False
    models: list[str] | None = None
    tokens_per_day: int | None = None
    max_parallel: int | None = None


@router.get("/admin/keys", access="admin", polled=True)
async def list_keys(context: RequestContext) -> Response:
    """The named keys, with their limits and the tokens that they have used today."""
    usage, named = context.services.usage, context.services.keys.named
    return JSONResponse([key.describe() | {"tokens_today": usage.tokens_today(key.name)} for key in named])


@router.post("/admin/keys", access="admin", body=KeyRequest)
async def add_key(context: RequestContext) -> Response:
    """Make a named key. The reply holds its secret, which is never shown again."""
    store, body = _store(context), await context.parse(KeyRequest)
    # A misspelt limit would give a key without it.
    if unknown := body.unknown():
        raise invalid(f"A key has no field {unknown[0]!r}", "See /openapi.json", param=unknown[0])
    if body.models == []:
        raise invalid("models is empty", "Name some, or leave it out to allow all", param="models")
    limits = Limits(tuple(body.models or ()), body.tokens_per_day, body.max_parallel)
    key, secret = await asyncio.to_thread(store.add, body.name, body.admin, limits)
    await context.services.keys.refresh(force=True)
    context.logged["added"] = key.name
    return JSONResponse(key.describe() | {"key": secret}, headers={"cache-control": "no-store"})


@router.delete("/admin/keys/{name}", access="admin")
async def remove_key(context: RequestContext) -> Response:
    """Remove a named key, and end its requests."""
    name = context.request.path_params["name"]
    await asyncio.to_thread(_store(context).remove, name)
    await context.services.keys.refresh(force=True)
    return JSONResponse({"name": name, "removed": True})


@router.get("/admin/usage", access="admin", polled=True)
async def usage(context: RequestContext) -> Response:
    """Requests and tokens by key and model; `since` is a duration such as 7d."""
    return JSONResponse(await _usage_rows(context))


@router.get("/me", polled=True)
async def me(context: RequestContext) -> Response:
    """The caller's key: its name, rights and limits, and the tokens that it has used today."""
    caller = context.caller
    # A name can pass to another key, so the dashboard files its chats under this.
    key_id = hashlib.sha256(caller.scope.encode()).hexdigest()[:16]
    rights = {"id": key_id, "name": caller.name, "admin": caller.is_admin, "manages": caller.manages}
    used = {"tokens_today": context.services.usage.tokens_today(caller.name)}
    return JSONResponse(rights | asdict(caller.limits) | used)


@router.get("/me/usage", polled=True)
async def my_usage(context: RequestContext) -> Response:
    """The caller's own rows of /admin/usage."""
    return JSONResponse([row for row in await _usage_rows(context) if row["key"] == context.caller.name])


@router.get("/me/models", polled=True)
async def my_models(context: RequestContext) -> Response:
    """The models that the caller may use, as in /admin/models, but without paths and warnings."""
    models = await visible_models(context)
    return JSONResponse(await asyncio.to_thread(lambda: [public_row(model) for model in models]))


@router.get("/me/requests/{id}", polled=True)
async def my_request(context: RequestContext) -> Response:
    """The record of one of the caller's own requests. It has no `outcome` while the request runs."""
    request_id = context.request.path_params["id"]
    fleet = context.services.fleet
    for record in fleet.requests() + fleet.recent():
        if (record["id"], record["key"]) == (request_id, context.caller.name):
            return JSONResponse(record)
    cause = f"No request {request_id[:128]!r} of this key is running or among the last {RECENT_REQUESTS}"
    raise YardError("not_found", cause, "Use the id in the reply's X-Request-Id header")


def _store(context: RequestContext) -> KeyStore:
    if not context.caller.is_admin:
        remedy = "Send an admin key, or run `llamayard keys` on the server as its user, with its STATE_PATH"
        raise YardError("forbidden", "Only an admin may make and remove keys", remedy)
    if (store := context.services.keys.store) is None:
        cause = "This server runs for one command, and has no named keys"
        raise YardError("unsupported_operation", cause, "Start one with `llamayard serve`")
    return store


async def _usage_rows(context: RequestContext) -> list[dict[str, Any]]:
    return await context.services.usage.rows(since_s(context))
