"""What every Ollama route shares: the error shape, model names and `keep_alive`."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Final

from pydantic import BeforeValidator

from gateway.api.common.dispatch import resolve_model
from gateway.api.common.fields import invalid
from gateway.api.common.visible import find_visible
from gateway.api.common.wire import Json, ndjson
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.catalog import Catalog, Model
from gateway.errors import YardError
from gateway.gallery.ollama.names import file_safe, untagged
from gateway.settings.values import duration

NDJSON: Final = "application/x-ndjson"
# Go's durations end at 292 years.
FOREVER_S: Final = 2**63 / 1e9


def ollama_error(error: YardError) -> Json:
    return {"error": str(error)}


def error_line(error: YardError) -> bytes:
    return ndjson(ollama_error(error))


def _keep_alive_s(value: Any) -> float | None:
    if value == "":
        return None
    if isinstance(value, str):
        return duration(value[:64])
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("expected seconds, or a duration such as 5m")
    return float(value) if 0 <= value < FOREVER_S else math.inf


# The value is in seconds, or None when unset. Infinity keeps the model loaded for ever.
KeepAlive = Annotated[Any, BeforeValidator(_keep_alive_s, json_schema_input_type=float | str)]


class NamedModel(Body):
    model: str = ""
    # The older spelling, and the only one that `ollama rm` fills.
    name: str = ""

    def named(self) -> str:
        return _required(self.model or self.name)


def _required(name: str) -> str:
    if not name:
        raise invalid("model is required", "Name one from /api/tags", param="model")
    return name


def nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)


def idle_receipt(context: RequestContext, ignored: list[str]) -> Json:
    """The receipt of a request for which no worker computed anything."""
    work = ("queue_ms", "load_ms", "prefill_ms", "decode_ms", "cached_tokens", "trimmed_tokens")
    return {"request_id": context.id, "device": None, **dict.fromkeys(work, 0), "ignored": ignored}


async def load(context: RequestContext, model: Model, keep_alive_s: float | None, ignored: list[str]) -> Json:
    """Load a model, and give the receipt."""
    receipt = await context.services.fleet.load(model, keep_alive_s, context.caller)
    return receipt | {"request_id": context.id, "ignored": ignored + unmet_keep_alive(model, keep_alive_s)}


async def unload(context: RequestContext, model: Model) -> None:
    if model.pinned and not context.caller.manages:
        cause = f"{model.name!r} is pinned, and this key does not manage the server"
        raise YardError("forbidden", cause, "Ask an admin to unload it", param="keep_alive")
    await context.services.fleet.unload(model.name)


def unmet_keep_alive(model: Model, keep_alive_s: float | None) -> list[str]:
    """For the receipt's `ignored`: a pinned model never expires, whoever asks."""
    return (
        ["keep_alive"] if model.pinned and keep_alive_s is not None and 0 <= keep_alive_s < math.inf else []
    )


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


async def local_name(context: RequestContext, name: str) -> str:
    """The catalog's spelling of a name, which Ollama matches in any case and with or without `:latest`."""
    for spelling in dict.fromkeys((_required(name), untagged(name) or name)):
        with suppress(YardError):
            await context.services.find(spelling, wildcards=False)
            return spelling
    return await asyncio.to_thread(_nearest_name, context.services.catalog, name)


def _nearest_name(catalog: Catalog, name: str) -> str:
    names = [model.name for model in catalog.models()] + [broken.name for broken in catalog.broken()]
    spellings = {untagged(known).casefold(): known for known in names}
    bare = untagged(name) or name
    if known := spellings.get(bare.casefold()) or spellings.get(file_safe(name).casefold()):
        return known
    # A wildcard alias is in no listing.
    return next((spelling for spelling in (bare, bare.lower()) if catalog.alias_owner(spelling)), bare)


@contextmanager
def saying_not_found(name: str) -> Iterator[None]:
    """The `ollama` command looks for the words "not found"."""
    try:
        yield
    except YardError as error:
        if error.status != 404:
            raise
        cause = f"model '{name[:200]}' not found"
        raise YardError("model_not_found", cause, error.remedy, param="model") from None


async def look_up(context: RequestContext, name: str) -> Model:
    """Find a model without fetching anything."""
    with saying_not_found(name):
        return await find_visible(context, await local_name(context, name))


async def find_model(context: RequestContext, name: str, ability: str | None = None) -> Model:
    """Find a model to run."""
    with saying_not_found(name):
        return await resolve_model(context, await local_name(context, name), ability)


def trims_by_default(model: Model) -> bool:
    """Ollama's clients expect a long input to be cut, unless the operator has chosen otherwise."""
    return model.spec.prompt.trim or model.sources.get("overflow", "default") == "default"
