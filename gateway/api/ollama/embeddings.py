"""/api/embed and the older /api/embeddings."""

import time
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import INT32_MAX, as_list
from gateway.api.common.vectors import MAX_INPUTS, VECTORS_AT_ONCE, Embeddings, as_numbers, run_embedding
from gateway.api.common.wire import json_response
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import json_array
from gateway.api.http.routing import Router
from gateway.api.ollama.common import (
    KeepAlive,
    find_model,
    load,
    nanoseconds,
    ollama_error,
    trims_by_default,
    unmet_keep_alive,
)

router = Router(errors=ollama_error)


class OllamaRequest(Body):
    model: str = ""
    truncate: bool | None = None
    keep_alive: KeepAlive = None
    options: dict[str, Any] = Field(default_factory=dict)

    def ignored(self) -> list[str]:
        return self.unknown() + [f"options.{name[:100]}" for name in list(self.options)[:64]]


class OllamaEmbedRequest(OllamaRequest):
    input: Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True), BeforeValidator(as_list)] = (
        Field(default_factory=list)
    )
    dimensions: Annotated[int, Field(ge=0, le=INT32_MAX)] = 0


class OllamaEmbeddingsRequest(OllamaRequest):
    prompt: str = ""


@router.post("/api/embed", body=OllamaEmbedRequest)
async def ollama_embed(context: RequestContext) -> Response:
    """Embed texts, in Ollama's shape. With no input, only load the model."""
    started = time.monotonic()
    body = await context.parse(OllamaEmbedRequest)
    result = await _embed_or_load(
        context, body, body.input, pb.Embed(dimensions=body.dimensions, normalize=True)
    )
    rest = {
        "model": body.model,
        "total_duration": nanoseconds((time.monotonic() - started) * 1000),
        "load_duration": nanoseconds(result.receipt["load_ms"]),
        "prompt_eval_count": result.prompt_tokens,
        "llamayard": result.receipt,
    }
    return json_response({"embeddings": json_array(result.vectors, as_numbers, VECTORS_AT_ONCE), **rest})


@router.post("/api/embeddings", body=OllamaEmbeddingsRequest)
async def ollama_embeddings(context: RequestContext) -> Response:
    """Embed one text, in Ollama's older shape, without scaling it to unit length."""
    body = await context.parse(OllamaEmbeddingsRequest)
    result = await _embed_or_load(context, body, [body.prompt], pb.Embed())
    return json_response({"embedding": as_numbers(b"".join(result.vectors)), "llamayard": result.receipt})


async def _embed_or_load(
    context: RequestContext, body: OllamaRequest, texts: list[str], job: pb.Embed
) -> Embeddings:
    model = await find_model(context, body.model, "embeddings")
    if texts in ([], [""]):
        return Embeddings([], 0, await load(context, model, body.keep_alive, body.ignored()))
    request = pb.Request(embed=job)
    request.embed.inputs.extend(pb.Input(text=text) for text in texts)
    request.embed.truncate = trims_by_default(model) if body.truncate is None else body.truncate
    ignored = body.ignored() + unmet_keep_alive(model, body.keep_alive)
    return await run_embedding(context, model, request, ignored, body.keep_alive)
