"""/api/create and /api/copy, which write presets."""

from typing import Any

from pydantic import Field
from starlette.responses import Response

from gateway.api.common.fields import invalid
from gateway.api.common.wire import json_response, ndjson
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.ollama.common import NDJSON, NamedModel, idle_receipt, look_up, ollama_error
from gateway.errors import YardError
from gateway.gallery.ollama.parameters import Customization

_MAX_TEXT_CHARS = 1024**2

router = Router(errors=ollama_error)


class CreateRequest(NamedModel):
    base: str = Field("", alias="from")
    system: str = Field("", max_length=_MAX_TEXT_CHARS)
    template: str = Field("", max_length=_MAX_TEXT_CHARS)
    parameters: dict[str, Any] = Field({}, max_length=64)
    stream: bool = True
    # These would give another model than the one in `from`, so they are refused and not ignored.
    files: dict[str, str] = Field({})
    adapters: dict[str, str] = Field({})
    quantize: str = ""
    modelfile: str = ""

    def customization(self) -> Customization:
        for name in ("files", "adapters", "quantize", "modelfile"):
            if getattr(self, name):
                remedy = "Name an installed model in `from`, or run `llamayard import` on the server"
                raise invalid(f"{name} is not supported", remedy, param=name)
        custom = Customization()
        custom.set_system(self.system)
        try:
            custom.set_parameters(self.parameters)
            custom.set_template(self.template, "template")
        except ValueError as error:
            raise invalid(f"parameters.{error}", "Correct it", param="parameters") from None
        except YardError as error:
            raise invalid(error.cause, error.remedy, param="template") from None
        return custom


class CopyRequest(Body):
    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


@router.post("/api/create", body=CreateRequest, access="admin")
async def create(context: RequestContext) -> Response:
    """Make a model from an installed one, with another system prompt, parameters or template."""
    body = await context.parse(CreateRequest)
    name, custom = body.named(), body.customization()
    if not body.base:
        raise invalid("from is required", "Name a model from /api/tags", param="from")
    warnings = await _derive(context, name, body.base, custom)
    done = {"status": "success", "llamayard": idle_receipt(context, body.unknown() + custom.ignored)}
    if not body.stream:
        return json_response(done)
    # `ollama create` shows only the statuses.
    notes = [*warnings, *(f"{field} is ignored" for field in body.unknown())]
    return Response(b"".join(ndjson({"status": note}) for note in notes) + ndjson(done), media_type=NDJSON)


@router.post("/api/copy", body=CopyRequest, access="admin")
async def copy(context: RequestContext) -> Response:
    """Give a model a second name, as a preset that changes nothing."""
    body = await context.parse(CopyRequest)
    await _derive(context, body.destination, body.source, Customization())
    return Response()


async def _derive(context: RequestContext, name: str, base: str, custom: Customization) -> list[str]:
    model = await look_up(context, base)
    return await context.services.gallery.derive(name, (model.preset or model).name, custom)
