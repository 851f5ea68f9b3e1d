"""/v1/tokenize, in LocalAI's shape, and its inverse."""

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.fields import TokenIds, add_tokens
from gateway.api.common.tokens import run_tokenizer
from gateway.api.common.wire import json_response, token_ids
from gateway.api.http.body import Body
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router

router = Router()


class TokenizeRequest(Body):
    model: str = ""
    content: str
    add_special: bool = False


class DetokenizeRequest(Body):
    model: str = ""
    tokens: TokenIds


@router.post("/v1/tokenize", "/tokenize", body=TokenizeRequest)
async def tokenize(context: RequestContext) -> Response:
    """Turn a text into token ids."""
    body = await context.parse(TokenizeRequest)
    model = await resolve_model(context, body.model, "tokenize")
    request = pb.Request(tokenize=pb.Tokenize(text=body.content, add_special=body.add_special))
    result, receipt = await run_tokenizer(context, model, request, body.unknown())
    return json_response({"tokens": token_ids(result.tokens), "llamayard": receipt})


@router.post("/v1/detokenize", "/detokenize", body=DetokenizeRequest)
async def detokenize(context: RequestContext) -> Response:
    """Turn token ids into text."""
    body = await context.parse(DetokenizeRequest)
    model = await resolve_model(context, body.model, "tokenize")
    request = pb.Request()
    request.tokenize.detokenize.SetInParent()
    await context.compute(lambda: add_tokens(request.tokenize.detokenize.tokens, body.tokens))
    result, receipt = await run_tokenizer(context, model, request, body.unknown())
    return json_response({"content": result.text, "llamayard": receipt})
