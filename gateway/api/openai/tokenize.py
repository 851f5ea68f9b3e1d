"""/v1/tokenize, in LocalAI's shape, and its inverse."""

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.body import Body
from gateway.api.exchange import Exchange
from gateway.api.routing import Router
from gateway.api.text.fields import TokenIds
from gateway.api.text.tokens import run_tokenizer
from gateway.api.text.wire import json_response

router = Router()


class TokenizeRequest(Body):
    model: str = ""
    content: str
    add_special: bool = False


class DetokenizeRequest(Body):
    model: str = ""
    tokens: TokenIds


@router.post("/v1/tokenize", "/tokenize", body=TokenizeRequest)
async def tokenize(exchange: Exchange) -> Response:
    """Turn a text into token ids."""
    body = await exchange.parse(TokenizeRequest)
    model = await exchange.model(body.model, "tokenize")
    job = pb.Tokenize(text=body.content, add_special=body.add_special)
    result, receipt = await run_tokenizer(exchange, model, job, body.unknown())
    return json_response({"tokens": list(result.tokens), "llamayard": receipt})


@router.post("/v1/detokenize", "/detokenize", body=DetokenizeRequest)
async def detokenize(exchange: Exchange) -> Response:
    """Turn token ids into text."""
    body = await exchange.parse(DetokenizeRequest)
    model = await exchange.model(body.model, "tokenize")
    job = pb.Tokenize(detokenize=pb.TokenList(tokens=body.tokens))
    result, receipt = await run_tokenizer(exchange, model, job, body.unknown())
    return json_response({"content": result.text, "llamayard": receipt})
