"""Embeddings in OpenAI's and Ollama's shapes, and reranking in Jina's and Cohere's."""

import asyncio
import base64
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import to_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model, run_request
from gateway.api.common.fields import INT32_MAX, TokenIds, as_list, invalid
from gateway.api.common.wire import Json, json_response
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.ollama.common import KeepAlive, find_model, load, nanoseconds, ollama_error
from gateway.catalog import Model

# OpenAI's own limit.
MAX_INPUTS: Final = 2048
# Writing more vectors than this on the event loop would be felt by other streams.
_INLINE_VECTORS: Final = 4

router = Router()


def _as_inputs(value: Any) -> Any:
    """One text, or one token array, is a list of one."""
    is_token_array = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_array else as_list(value)


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1, le=INT32_MAX)]


class EmbeddingRequest(Body):
    model: str = ""
    input: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_inputs),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False


class OllamaRequest(Body):
    model: str = ""
    truncate: bool = False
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


class Document(Body):
    text: str


class RerankRequest(Body):
    model: str = ""
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[
        list[Annotated[Document, BeforeValidator(_as_document)]],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    ]
    top_n: Count | None = None
    return_documents: bool = True
    # Jina and Voyage spell it `truncation`.
    truncate: Annotated[bool, Field(validation_alias=AliasChoices("truncate", "truncation"))] = False


@dataclass(frozen=True, slots=True)
class _Embedded:
    vectors: list[bytes]
    prompt_tokens: int
    receipt: Json


@router.post("/v1/embeddings", "/embeddings", "/v1/engines/{model:path}/embeddings", body=EmbeddingRequest)
async def embeddings(context: RequestContext) -> Response:
    """Embed texts or token arrays."""
    body = await context.parse(EmbeddingRequest)
    for index, item in enumerate(body.input):
        if not item:
            raise invalid(f"input[{index}] is empty", "Leave it out", param="input")
    name = context.request.path_params.get("model") or body.model
    model = await resolve_model(context, name, "embeddings")
    inputs = [pb.Input(text=item) if isinstance(item, str) else pb.Input(tokens=item) for item in body.input]
    job = pb.Embed(inputs=inputs, truncate=body.truncate, dimensions=body.dimensions or 0, normalize=True)
    result = await _embed(context, model, job, body.unknown())
    spell = _as_base64 if body.encoding_format == "base64" else _as_numbers

    def item_json(index: int, vector: bytes) -> bytes:
        return b'{"object":"embedding","index":%d,"embedding":%b}' % (index, spell(vector))

    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    rest = {"object": "list", "model": name or model.name, "usage": usage, "llamayard": result.receipt}
    return await _with_vectors("data", result.vectors, item_json, rest)


@router.post("/api/embed", body=OllamaEmbedRequest, errors=ollama_error)
async def ollama_embed(context: RequestContext) -> Response:
    """Embed texts, in Ollama's shape. With no input, only load the model."""
    started = time.monotonic()
    body = await context.parse(OllamaEmbedRequest)
    result = await _ollama(context, body, body.input, pb.Embed(dimensions=body.dimensions, normalize=True))
    rest = {
        "model": body.model,
        "total_duration": nanoseconds((time.monotonic() - started) * 1000),
        "load_duration": nanoseconds(result.receipt["load_ms"]),
        "prompt_eval_count": result.prompt_tokens,
        "llamayard": result.receipt,
    }
    return await _with_vectors("embeddings", result.vectors, lambda _, vector: _as_numbers(vector), rest)


@router.post("/api/embeddings", body=OllamaEmbeddingsRequest, errors=ollama_error)
async def ollama_embeddings(context: RequestContext) -> Response:
    """Embed one text, in Ollama's older shape, without scaling it to unit length."""
    body = await context.parse(OllamaEmbeddingsRequest)
    result = await _ollama(context, body, [body.prompt], pb.Embed())
    return json_response(
        {"embedding": array("f", b"".join(result.vectors)).tolist(), "llamayard": result.receipt}
    )


@router.post("/v1/rerank", "/rerank", "/v2/rerank", body=RerankRequest)
async def rerank(context: RequestContext) -> Response:
    """Order documents by how well they answer a query."""
    body = await context.parse(RerankRequest)
    model = await resolve_model(context, body.model, "rerank")
    texts = [document.text for document in body.documents]
    job = pb.Rerank(query=body.query, documents=texts, truncate=body.truncate)
    async with run_request(context, model, pb.Request(rerank=job)) as reply:
        scores = [score async for event in reply for score in event.scores.scores]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    ]
    tokens = reply.finished.prompt_tokens
    return json_response(
        {
            "id": context.id,
            "model": body.model or model.name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "llamayard": reply.receipt(body.unknown()),
        }
    )


async def _embed(
    context: RequestContext,
    model: Model,
    job: pb.Embed,
    ignored: list[str],
    keep_alive_s: float | None = None,
) -> _Embedded:
    async with run_request(context, model, pb.Request(embed=job), keep_alive_s) as reply:
        vectors = [vector async for event in reply for vector in event.vectors.vectors]
    return _Embedded(vectors, reply.finished.prompt_tokens, reply.receipt(ignored))


async def _ollama(context: RequestContext, body: OllamaRequest, texts: list[str], job: pb.Embed) -> _Embedded:
    model = await find_model(context, body.model, "embeddings")
    if texts in ([], [""]):
        return _Embedded([], 0, await load(context, model, body.keep_alive, body.ignored()))
    job.inputs.extend(pb.Input(text=text) for text in texts)
    job.truncate = body.truncate
    return await _embed(context, model, job, body.ignored(), body.keep_alive)


def _as_numbers(vector: bytes) -> bytes:
    return to_json(array("f", vector).tolist())


def _as_base64(vector: bytes) -> bytes:
    return b'"%b"' % base64.b64encode(vector)


async def _with_vectors(
    key: str, vectors: Sequence[bytes], spell: Callable[[int, bytes], bytes], rest: Json
) -> Response:
    """Write a vector at a time: one call for them all would hold the interpreter lock throughout."""

    def write() -> bytes:
        items = b",".join(spell(index, vector) for index, vector in enumerate(vectors))
        return b"{%b:[%b],%b" % (to_json(key), items, to_json(rest)[1:])

    content = write() if len(vectors) <= _INLINE_VECTORS else await asyncio.to_thread(write)
    return Response(content, media_type="application/json")
