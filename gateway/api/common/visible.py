"""The models and workers that a caller may see. Routes that are not an admin's look them up only here."""

from contextlib import suppress
from typing import Any

from gateway.api.http.context import RequestContext
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.event_loop import paced
from gateway.keys.caller import Caller


def may_see(caller: Caller, model: Model) -> bool:
    """An alias is another name for its target. A preset has a prompt of its own, so it must match itself."""
    target = model.preset.name if model.preset else model.alias_of or model.name
    return caller.limits.allows(target) or (bool(model.alias_of) and caller.limits.allows(model.name))


async def visible_models(context: RequestContext) -> list[Model]:
    return [model async for model in paced(await context.services.models()) if may_see(context.caller, model)]


def visible_workers(context: RequestContext) -> list[dict[str, Any]]:
    return [each for each in context.services.fleet.workers() if context.caller.limits.allows(each["model"])]


async def find_visible(context: RequestContext, name: str | None, *, download: bool = False) -> Model:
    """Look a model up; with no name, the first. One that the key may not use does not seem to exist."""
    services, caller = context.services, context.caller
    look_up = services.model if download else services.find
    if not caller.limits.models:
        return await look_up(name)
    if not name:
        models = sorted(await visible_models(context), key=lambda model: "chat" not in model.abilities)
        name = models[0].name if models else ""
    try:
        if name and await _may_use(context, name):
            return await look_up(name)
    except YardError as error:
        # Its message may suggest the name of another key's model.
        if error.code != "model_not_found":
            raise
    raise YardError(
        "model_not_found",
        f"There is no model {f'named {name[:200]!r} ' if name else ''}that the key {caller.name!r} may use",
        "List its models with `llamayard ls`, or ask an admin for another key",
        param="model",
    )


async def _may_use(context: RequestContext, name: str) -> bool:
    services, caller = context.services, context.caller
    try:
        if may_see(caller, await services.find(name)):
            return True
    except YardError:
        # The key may learn why a model of its own is broken, or have it installed from a gallery.
        return caller.limits.allows(name)
    # A caller can make up a name that fits both its pattern and the wildcard alias of another model.
    with suppress(YardError):
        return caller.limits.allows(name) and bool(await services.find(name, wildcards=False))
    return False
