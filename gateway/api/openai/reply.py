"""The envelope around the choices of a chat, a completion or an edit, whole or streamed."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable
from typing import Protocol

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.generation import Generation, GenerationSpec, Usage, generate
from gateway.api.common.wire import EVENT_STREAM, Json, json_response, long_sse, new_id, sse
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import Chunk
from gateway.api.http.routing import openai_error
from gateway.api.http.streaming import sse_comment, stream_response
from gateway.api.openai.request import GenerationRequest, StreamOptions


class ChoiceFormatter(Protocol):
    """How a route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: pb.Delta) -> Json: ...

    def opening(self, choice_count: int) -> Iterable[Json]: ...

    def piece(self, delta: pb.Delta) -> Json | None:
        """None when the delta holds nothing but the finish reason."""

    def ping(self, index: int) -> Json | None:
        """A chunk's choice that adds nothing, or None to send a comment."""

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
        stream = _Stream(spec, formatter, envelope, body.stream_options or StreamOptions())
        return await stream_response(
            context,
            stream.chunks(context),
            EVENT_STREAM,
            lambda error: sse(openai_error(error)),
            ping=stream.ping,
        )
    async with generate(context, spec) as generation:
        choices = [formatter.whole(choice) for choice in await generation.collect()]
    ending = {
        "usage": _usage(generation.usage()),
        "timings": generation.timings(),
        "llamayard": generation.receipt(),
    }
    return json_response({**envelope, "choices": choices, **ending})


class _Stream:
    def __init__(
        self, spec: GenerationSpec, formatter: ChoiceFormatter, envelope: Json, options: StreamOptions
    ) -> None:
        self._spec, self._formatter, self._with_usage = spec, formatter, options.include_usage
        self._counts_as_it_goes = options.include_usage and options.continuous_usage_stats
        self._envelope = envelope | {"usage": None} if self._with_usage else envelope
        self._unfinished = set(range(spec.choice_count))
        self._opened = False

    async def chunks(self, context: RequestContext) -> AsyncGenerator[Chunk, None]:
        formatter, envelope = self._formatter, self._envelope
        last: Json = envelope | {"choices": []}
        async with generate(context, self._spec) as generation:
            yield self._opening(self._counts(generation))
            async for delta in generation.deltas:
                if piece := formatter.piece(delta):
                    yield long_sse(envelope | {"choices": [piece]} | self._counts(generation))
                if delta.finish_reason:
                    # As in vLLM, `stop_reason` names the stop string.
                    stop = {"stop_reason": delta.stop_string} if delta.stop_string else {}
                    last = envelope | {"choices": [formatter.ending(delta) | stop]}
                    self._unfinished.discard(delta.choice)
                    # The very last chunk waits for the receipt.
                    if self._unfinished:
                        yield sse(last)
        before = b""
        if self._with_usage:
            before, last = sse(last), envelope | {"choices": [], "usage": _usage(generation.usage())}
        yield (
            before
            + sse(last | {"timings": generation.timings(), "llamayard": generation.receipt()})
            + b"data: [DONE]\n\n"
        )

    def ping(self) -> bytes:
        if opening := self._opening({}):
            return opening
        choice = self._formatter.ping(min(self._unfinished)) if self._unfinished else None
        return sse(self._envelope | {"choices": [choice]}) if choice else sse_comment()

    def _counts(self, generation: Generation) -> Json:
        if not self._counts_as_it_goes:
            return {}
        totals: Counter[str] = Counter()
        for reply in generation.replies.values():
            totals.update(reply.tokens())
        return {"usage": _usage(Usage(**totals, reasoning_tokens=0))}

    def _opening(self, counts: Json) -> bytes:
        """Empty after the first call."""
        choices = () if self._opened else self._formatter.opening(self._spec.choice_count)
        self._opened = True
        return b"".join(sse(self._envelope | {"choices": [choice]} | counts) for choice in choices)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
