"""The OpenAPI document, derived from the endpoints so that it cannot drift from them."""

import asyncio
import inspect
import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.responses import JSONResponse, Response

from gateway.api.exchange import Exchange
from gateway.api.routing import Endpoint, Router

_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")


def router_for(endpoints: Sequence[Endpoint]) -> Router:
    router = Router()
    document = cache(lambda: _document(endpoints))

    @router.get("/openapi.json")
    async def openapi(exchange: Exchange) -> Response:
        """This document."""
        return JSONResponse(await asyncio.to_thread(document))

    return router


def _document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    bodies = dict.fromkeys(endpoint.body for endpoint in endpoints if endpoint.body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    schema_of = {body: reference for (body, _), reference in references.items()}
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        for path in endpoint.paths:
            operations = paths.setdefault(_PARAMETER.sub(r"{\1}", path), {})
            operations[endpoint.method.lower()] = _operation(endpoint, path, schema_of)
    return {
        "openapi": "3.1.0",
        "info": {"title": "llamayard", "version": metadata.version("llamayard")},
        "paths": paths,
        "components": {
            "schemas": schemas.get("$defs", {}),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, path: str, schema_of: dict[type[BaseModel], Any]) -> dict[str, Any]:
    summary = (inspect.getdoc(endpoint.handler) or "").partition("\n")[0]
    operation: dict[str, Any] = {
        "summary": summary if path == endpoint.paths[0] else f"The same as {endpoint.paths[0]}.",
        "tags": [endpoint.handler.__module__.removeprefix("gateway.").removeprefix("api.").split(".")[0]],
        "security": [] if endpoint.access == "public" else [{"apiKey": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(path)
        ],
        "responses": {
            "200": {"description": "Success"},
            "default": {"description": "An error whose message gives the cause and the remedy"},
        },
    }
    if endpoint.body:
        content = {"application/json": {"schema": schema_of[endpoint.body]}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation
