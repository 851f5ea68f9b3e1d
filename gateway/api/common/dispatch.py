"""Finds the model that a request names, and sends the request to one of its workers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backends.protocol import worker_pb2 as pb
from gateway.api.common.defaults import apply_defaults
from gateway.api.http.context import RequestContext
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import Reply


async def first_able(context: RequestContext, ability: str) -> str | None:
    models = sorted(await context.services.models(), key=lambda model: bool(model.alias_of))
    return next((model.name for model in models if ability in model.abilities), None)


async def resolve_model(context: RequestContext, name: str | None, ability: str | None = None) -> Model:
    """Find the named model and check that it has `ability`. With no name, take the first that has it."""
    if not name and ability:
        name = await first_able(context, ability)
    model = await context.services.model(name or None)
    context.logged["model"] = model.name
    if ability and ability not in model.abilities:
        raise YardError(
            "unsupported_operation",
            f"{model.name!r} does not support {ability}; it can do: {', '.join(sorted(model.abilities))}",
            f"Name a model that supports {ability}",
            param="model",
        )
    return model


@asynccontextmanager
async def run_request(
    context: RequestContext, model: Model, request: pb.Request, keep_alive_s: float | None = None
) -> AsyncIterator[Reply]:
    """The block starts once a worker has accepted the request. Leaving it early cancels the request."""
    request.id, request.cache_scope = request.id or context.id, context.scope
    apply_defaults(request, model.defaults)
    async with context.services.fleet.run(model, request, keep_alive_s=keep_alive_s) as reply:
        yield reply
    for count in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        if tokens := getattr(reply.finished, count):
            context.logged[count] = context.logged.get(count, 0) + tokens
