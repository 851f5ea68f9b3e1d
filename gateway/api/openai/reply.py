"""The envelope around the choices of a chat, a completion or an edit, whole or streamed."""

import time
from collections.abc import AsyncGenerator, Iterable
from typing import Protocol

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.generation import GenerationSpec, Usage, generate
from gateway.api.common.wire import EVENT_STREAM, Json, json_response, new_id, sse
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import openai_error
from gateway.api.http.streaming import stream_response
from gateway.api.openai.request import GenerationRequest


class ChoiceFormatter(Protocol):
    """How a route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: pb.Delta) -> Json: ...

    def opening(self, choice_count: int) -> Iterable[Json]: ...

    def piece(self, delta: pb.Delta) -> Json | None:
        """None when the delta holds nothing but the finish reason."""

    def ending(self, delta: pb.Delta) -> Json: ...


async def answer(
    context: RequestContext, body: GenerationRequest, spec: GenerationSpec, formatter: ChoiceFormatter
) -> Response:
    envelope = {
        "id": new_id(formatter.id_prefix),
        "object": formatter.chunk_object if body.stream else formatter.whole_object,
        "created": int(time.time()),
        "model": body.model or spec.model.name,
    }
    if body.stream:
        chunks = _chunks(context, spec, formatter, envelope, with_usage=body.streams_usage)
        return await stream_response(context, chunks, EVENT_STREAM, lambda error: sse(openai_error(error)))
    async with generate(context, spec) as generation:
        choices = [formatter.whole(choice) for choice in await generation.collect()]
    ending = {"usage": _usage(generation.usage()), "llamayard": generation.receipt()}
    return json_response({**envelope, "choices": choices, **ending})


async def _chunks(
    context: RequestContext,
    spec: GenerationSpec,
    formatter: ChoiceFormatter,
    envelope: Json,
    *,
    with_usage: bool,
) -> AsyncGenerator[bytes, None]:
    if with_usage:
        envelope["usage"] = None
    unfinished = spec.choice_count
    last: Json = envelope | {"choices": []}
    async with generate(context, spec) as generation:
        yield b"".join(sse(envelope | {"choices": [choice]}) for choice in formatter.opening(unfinished))
        async for delta in generation.deltas:
            if piece := formatter.piece(delta):
                yield sse(envelope | {"choices": [piece]})
            if delta.finish_reason:
                last = envelope | {"choices": [formatter.ending(delta)]}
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
