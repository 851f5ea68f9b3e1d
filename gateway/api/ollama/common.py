"""What every Ollama route shares: the error shape, model names and `keep_alive`."""

import math
import re
from typing import Annotated, Any, Final

from pydantic import BeforeValidator

from gateway.api.body import Body
from gateway.api.exchange import Exchange
from gateway.api.text.fields import invalid
from gateway.api.text.wire import Json, ndjson
from gateway.catalog import Catalog, Model
from gateway.errors import YardError
from gateway.settings.values import duration

NDJSON: Final = "application/x-ndjson"

_DEFAULT_PARTS: Final = re.compile(r"^(?:registry\.ollama\.ai/)?library/|:latest$", re.IGNORECASE)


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
    # Go's durations end at 292 years.
    return float(value) if 0 <= value < 2**63 / 1e9 else math.inf


# Seconds, or None when unset; infinity is for ever.
KeepAlive = Annotated[Any, BeforeValidator(_keep_alive_s)]


class NamedModel(Body):
    model: str = ""
    # The older spelling, and the only one that `ollama rm` fills.
    name: str = ""

    def named(self) -> str:
        return _required(self.model or self.name)


def _required(name: str) -> str:
    if not name:
        raise invalid("model", "model is required", "Name one from /api/tags")
    return name


def nanoseconds(milliseconds: float) -> int:
    return round(milliseconds * 1e6)


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def untagged(name: str) -> str:
    return _DEFAULT_PARTS.sub("", name)


def file_safe(name: str) -> str:
    """The name under which a pulled `host/owner/model:tag` is kept, so that it is found again."""
    return untagged(name).replace("/", "__").replace(":", "-")


def local_name(catalog: Catalog, name: str) -> str:
    """The catalog's spelling of a name, which Ollama matches in any case and with or without `:latest`."""
    _required(name)
    names = [model.name for model in catalog.models()] + [broken.name for broken in catalog.broken()]
    if name in names:
        return name
    spellings = {untagged(known).casefold(): known for known in names}
    bare = untagged(name)
    if bare in names:
        return bare
    return spellings.get(bare.casefold()) or spellings.get(file_safe(name).casefold()) or bare


def not_found(name: str, error: YardError) -> YardError:
    """The `ollama` command looks for these words."""
    return YardError("model_not_found", f"model '{name[:200]}' not found", error.remedy, param="model")


def look_up(catalog: Catalog, name: str) -> Model:
    """Find a model without fetching anything."""
    try:
        return catalog.find(local_name(catalog, name))
    except YardError as error:
        raise (not_found(name, error) if error.code == "model_not_found" else error) from None


async def find_model(exchange: Exchange, name: str, ability: str | None = None) -> Model:
    """Find a model to run."""
    try:
        return await exchange.model(local_name(exchange.services.catalog, name), ability)
    except YardError as error:
        raise (not_found(name, error) if error.code == "model_not_found" else error) from None
