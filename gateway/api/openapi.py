"""The OpenAPI document. Routes and requests are derived from the endpoints; replies are in replies.yaml."""

import asyncio
import inspect
import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Final

import yaml
from pydantic.json_schema import models_json_schema
from starlette.responses import JSONResponse, Response

from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Endpoint, Router

_PARAMETER: Final = re.compile(r"\{(\w+)(?::\w+)?\}")
_REFERENCE: Final = "#/components/schemas/{model}"
_DESCRIPTION: Final = (
    "In a request, null means that a field is unset. A field that has no effect is listed in the reply's "
    "`llamayard.ignored`. The schema of a stream describes one of its events or lines."
)


def router_for(endpoints: Sequence[Endpoint]) -> Router:
    router = Router()
    document = cache(lambda: _document(endpoints))

    @router.get("/openapi.json")
    async def openapi(context: RequestContext) -> Response:
        """This document."""
        return JSONResponse(await asyncio.to_thread(document))

    return router


def _document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    replies = yaml.safe_load(Path(__file__).with_name("replies.yaml").read_bytes())
    bodies = dict.fromkeys(endpoint.body for endpoint in endpoints if endpoint.body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=_REFERENCE
    )
    schema_of: dict[type, Any] = {body: reference for (body, _), reference in references.items()}
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        for path in endpoint.paths:
            operation = _operation(endpoint, path, schema_of) | {"responses": _responses(endpoint, replies)}
            paths.setdefault(_template(path), {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "llamayard", "version": metadata.version("llamayard"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": dict(**schemas.get("$defs", {}), **replies["schemas"]),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _template(path: str) -> str:
    return _PARAMETER.sub(r"{\1}", path)


def _operation(endpoint: Endpoint, path: str, schema_of: dict[type, Any]) -> dict[str, Any]:
    summary = (inspect.getdoc(endpoint.handler) or "").partition("\n")[0]
    operation: dict[str, Any] = {
        "summary": summary if path == endpoint.paths[0] else f"The same as {_template(endpoint.paths[0])}.",
        "tags": [endpoint.handler.__module__.removeprefix("gateway.").removeprefix("api.").split(".")[0]],
        "security": [] if endpoint.access == "public" else [{"apiKey": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(path)
        ],
    }
    if endpoint.body:
        content = {"application/json": {"schema": schema_of[endpoint.body]}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _responses(endpoint: Endpoint, replies: dict[str, Any]) -> dict[str, Any]:
    success = replies["routes"].get(f"{endpoint.method} {_template(endpoint.paths[0])}", {})
    failure = {"application/json": replies["errors"][endpoint.errors.__name__]}
    return {
        "200": _response("Success", success),
        "default": _response("An error whose message gives the cause and the remedy", failure),
    }


def _response(description: str, schema_names: dict[str, str]) -> dict[str, Any]:
    content = {
        kind: {"schema": {"$ref": _REFERENCE.format(model=name)}} for kind, name in schema_names.items()
    }
    return {"description": description, "content": content} if content else {"description": description}
