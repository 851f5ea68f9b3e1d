"""/v1/models."""

from collections.abc import Callable
from typing import Final

from pydantic_core import SchemaError, SchemaValidator, core_schema
from starlette.responses import Response

from gateway.api.common.fields import invalid
from gateway.api.common.listing import modified_s, timestamp
from gateway.api.common.visible import find_visible, visible_models
from gateway.api.common.wire import Json, json_response
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.catalog import Model
from gateway.event_loop import paced
from gateway.fleet.scheduler import PlannedContexts

MAX_FILTER_CHARS: Final = 256

router = Router()


@router.get("/v1/models", "/models", polled=True)
async def list_models(context: RequestContext) -> Response:
    """List the models; `filter` is a regular expression for their names."""
    wanted = _matcher(context.request.query_params.get("filter", ""))
    models = await visible_models(context)
    planned: PlannedContexts = {}
    data = [_describe(context, each, each.name, planned) async for each in paced(models) if wanted(each.name)]
    listing: Json = {"object": "list", "data": data}
    if _is_anthropic(context):
        ids = [entry["id"] for entry in data] or [None]
        listing |= {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return json_response(listing)


@router.get("/v1/models/{name:path}")
async def get_model(context: RequestContext) -> Response:
    """Describe one model."""
    name = context.request.path_params["name"]
    if not name:
        return await list_models(context)
    return json_response(_describe(context, await find_visible(context, name), name, {}))


def _matcher(pattern: str) -> Callable[[str], bool]:
    refusal = invalid(
        f"filter is not a regular expression of at most {MAX_FILTER_CHARS} characters",
        "Correct it; look-around and back-references are not supported",
        param="filter",
    )
    if len(pattern) > MAX_FILTER_CHARS:
        raise refusal
    try:
        # pydantic's engine takes linear time, as Go's does; with `re`, one pattern could stall the server.
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        raise refusal from None


def _is_anthropic(context: RequestContext) -> bool:
    """Anthropic's clients list models at the same path."""
    return "anthropic-version" in context.request.headers


def _describe(context: RequestContext, model: Model, name: str, planned: PlannedContexts) -> Json:
    created_s = modified_s(model)
    entry: Json = {"id": name, "object": "model", "created": int(created_s), "owned_by": "llamayard"}
    entry["max_model_len"] = context.services.fleet.context_size(model, planned)
    if _is_anthropic(context):
        entry["max_input_tokens"] = entry["max_model_len"]
        entry |= {"type": "model", "display_name": name, "lifecycle": "active"}
        entry["created_at"] = timestamp(created_s)
    return entry
