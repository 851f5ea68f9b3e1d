"""The envelope around the choices of a chat, a completion or an edit, whole or streamed."""

import time
from collections.abc import AsyncGenerator, Iterable
from typing import Protocol

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.exchange import Exchange
from gateway.api.openai.request import GenerationRequest
from gateway.api.routing import openai_error
from gateway.api.text.generation import Order, Usage, generate
from gateway.api.text.wire import EVENT_STREAM, Json, json_response, new_id, sse


class Wording(Protocol):
    """How a route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: pb.Delta) -> Json: ...

    def opening(self, choice_count: int) -> Iterable[Json]: ...

    def piece(self, delta: pb.Delta) -> Json | None:
        """None when the delta holds nothing but the finish reason."""

    def ending(self, delta: pb.Delta) -> Json: ...


async def answer(exchange: Exchange, body: GenerationRequest, order: Order, wording: Wording) -> Response:
    envelope = {
        "id": new_id(wording.id_prefix),
        "object": wording.chunk_object if body.stream else wording.whole_object,
        "created": int(time.time()),
        "model": body.model or order.model.name,
    }
    if body.stream:
        chunks = _chunks(exchange, order, wording, envelope, with_usage=body.streams_usage)
        return await exchange.stream(chunks, EVENT_STREAM, lambda error: sse(openai_error(error)))
    async with generate(exchange, order) as generation:
        choices = [wording.whole(choice) for choice in await generation.collect()]
    ending = {"usage": _usage(generation.usage()), "llamayard": generation.receipt()}
    return json_response({**envelope, "choices": choices, **ending})


async def _chunks(
    exchange: Exchange, order: Order, wording: Wording, envelope: Json, *, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    if with_usage:
        envelope["usage"] = None
    unfinished = order.choice_count
    last: Json = envelope | {"choices": []}
    async with generate(exchange, order) as generation:
        yield b"".join(sse(envelope | {"choices": [choice]}) for choice in wording.opening(unfinished))
        async for delta in generation.deltas:
            if piece := wording.piece(delta):
                yield sse(envelope | {"choices": [piece]})
            if delta.finish_reason:
                last = envelope | {"choices": [wording.ending(delta)]}
                unfinished -= 1
                # The very last chunk waits for the receipt.
                if unfinished:
                    yield sse(last)
    before = b""
    if with_usage:
        before, last = sse(last), envelope | {"choices": [], "usage": _usage(generation.usage())}
    yield before + sse(last | {"llamayard": generation.receipt()}) + b"data: [DONE]\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
