"""Embeddings in OpenAI's format, and reranking in Jina's, Cohere's and TEI's."""

import base64
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import JSONResponse, Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model, run_request
from gateway.api.common.fields import INT32_MAX, TokenIds, as_input, as_inputs, invalid, missing
from gateway.api.common.receipt import receipt_header
from gateway.api.common.vectors import MAX_INPUTS, VECTORS_AT_ONCE, as_numbers, run_embedding
from gateway.api.common.wire import Json, json_response
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import json_array
from gateway.api.http.routing import Router
from gateway.catalog import Model

router = Router()


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1, le=INT32_MAX)]


class EmbeddingRequest(Body):
    model: str = ""
    input: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(as_inputs),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool | None = None


class Document(Body):
    text: str


Documents = Annotated[
    list[Annotated[Document, BeforeValidator(_as_document)]],
    Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
]


class RerankRequest(Body):
    model: str = ""
    query: Annotated[str, Field(min_length=1)]
    documents: Documents | None = None
    # TEI's name for them, which also selects its reply.
    texts: Documents | None = None
    return_text: bool = False
    top_n: Count | None = None
    return_documents: bool = True
    # Jina and Voyage encode it `truncation`.
    truncate: Annotated[bool | None, Field(validation_alias=AliasChoices("truncate", "truncation"))] = None


@router.post("/v1/embeddings", "/embeddings", "/v1/engines/{model:path}/embeddings", body=EmbeddingRequest)
async def embeddings(context: RequestContext) -> Response:
    """Embed texts or token arrays."""
    body = await context.parse(EmbeddingRequest)
    for index, item in enumerate(body.input):
        if not item:
            raise invalid(f"input[{index}] is empty", "Leave it out", param="input")
    name = context.request.path_params.get("model") or body.model
    model = await resolve_model(context, name, "embeddings")
    truncate = _truncates(body.truncate, model)
    request = pb.Request(embed=pb.Embed(truncate=truncate, dimensions=body.dimensions or 0, normalize=True))
    await context.compute(lambda: request.embed.inputs.extend(as_input(item) for item in body.input))
    result = await run_embedding(context, model, request, body.unknown())
    encode = _as_base64 if body.encoding_format == "base64" else as_numbers

    def item_at(index: int) -> Json:
        return {"object": "embedding", "index": index, "embedding": encode(result.vectors[index])}

    data = json_array(range(len(result.vectors)), item_at, VECTORS_AT_ONCE)
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    rest = {"object": "list", "model": name or model.name, "usage": usage, "llamayard": result.receipt}
    return json_response({"data": data, **rest})


@router.post("/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking", "/reranking", body=RerankRequest)
async def rerank(context: RequestContext) -> Response:
    """Order documents by how well they answer a query."""
    body = await context.parse(RerankRequest)
    if not (documents := body.documents or body.texts):
        raise missing("documents")
    model = await resolve_model(context, body.model, "rerank")
    request = pb.Request(rerank=pb.Rerank(query=body.query, truncate=_truncates(body.truncate, model)))
    texts, is_tei = request.rerank.documents, not body.documents
    texts.extend(document.text for document in documents)
    unknown = body.unknown()
    context.drop_input()
    async with run_request(context, model, request) as reply:
        scores = [score async for event in reply for score in event.scores.scores]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    others = {"return_documents"} if is_tei else {"texts", "return_text"}
    receipt = reply.receipt([*unknown, *sorted(body.model_fields_set & others)])
    if is_tei:
        ranks = [
            {"index": i, "score": scores[i]} | ({"text": texts[i]} if body.return_text else {}) for i in best
        ]
        # A bare list has no place for the receipt.
        return JSONResponse(ranks, headers=receipt_header(receipt))
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    tokens = reply.finished.prompt_tokens
    return json_response(
        {
            "id": context.id,
            "model": body.model or model.name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "llamayard": receipt,
        }
    )


def _truncates(asked: bool | None, model: Model) -> bool:
    """The request's choice, or else the config's `overflow`."""
    return model.spec.prompt.trim if asked is None else asked


def _as_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
