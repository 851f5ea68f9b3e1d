"""Finds the model that a request names, and sends the request to one of its workers."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from backends.protocol import worker_pb2 as pb
from gateway.api.common.defaults import apply_defaults
from gateway.api.common.visible import find_visible, visible_models
from gateway.api.http.context import RequestContext
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import Reply


async def first_able(context: RequestContext, ability: str) -> str | None:
    models = sorted(await visible_models(context), key=lambda model: bool(model.alias_of))
    return next((model.name for model in models if ability in model.abilities), None)


async def resolve_model(context: RequestContext, name: str | None, ability: str | None = None) -> Model:
    """Find the named model and check that it has `ability`. With no name, take the first that has it."""
    if not name and ability:
        name = await first_able(context, ability)
    model = await find_visible(context, name or None, download=True)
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
    services, caller = context.services, context.caller
    counts = not (context.is_admitted or request.HasField("tokenize"))

    def admit() -> None:
        services.keys.confirm(caller)
        if counts:
            services.usage.check_quota(caller)

    # It is checked again when its turn comes, or a burst could queue many times its key's quota.
    admit()
    context.is_admitted |= counts
    with _counted(context, model, counts) as used:
        async with services.fleet.run(model, request, keep_alive_s, caller, used, admit) as reply:
            if context.waiting_body:
                context.waiting_body.release()
            yield reply


@contextmanager
def _counted(context: RequestContext, model: Model, counts: bool) -> Iterator[Counter[str]]:
    """If it `counts`, count the request, unless it is refused with 429.

    The fleet counts the tokens, and notes them in what this yields. They are logged however the request ends.
    """
    used: Counter[str] = Counter()
    try:
        yield used
    except YardError as error:
        counts &= error.status != 429
        raise
    finally:
        if counts:
            context.services.usage.add(context.caller.name, model.name, {"requests": 1})
            context.logged.setdefault("prompt_tokens", 0)
        for name, tokens in used.items():
            if tokens:
                context.logged[name] = context.logged.get(name, 0) + tokens
