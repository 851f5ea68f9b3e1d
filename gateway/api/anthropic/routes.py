"""/v1/messages and its token count."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Final

from pydantic_core import from_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.anthropic.request import CountRequest, MessagesRequest
from gateway.api.common.blocks import Block, BlockReader, Step
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.generation import Generation, GenerationSpec, generate, prepare
from gateway.api.common.tokens import count_input
from gateway.api.common.wire import EVENT_STREAM, Json, json_response, named_sse, new_id
from gateway.api.http.context import RequestContext
from gateway.api.http.routing import Router
from gateway.api.http.streaming import sse_comment, stream_response
from gateway.errors import YardError

_ERROR_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
# A delta's type and the key of its text, by the kind of block.
_DELTAS: Final = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_FIELD_NAMES: Final = {
    "think": "thinking",
    "reasoning_budget": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    "stop": "stop_sequences",
}


def anthropic_error(error: YardError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # Coding agents shorten their history when they read these words.
    lead_in = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{lead_in}{error}", "code": error.code}}


router = Router(errors=anthropic_error)


@router.post("/v1/messages", "/messages", body=MessagesRequest)
async def create_message(context: RequestContext) -> Response:
    """Answer a conversation."""
    body = await context.parse(MessagesRequest)
    spec = await _spec(context, body)
    message = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.model or spec.model.name,
    }
    if body.stream:
        stream = _Stream()
        events = stream.events(context, spec, message)
        return await stream_response(
            context, events, EVENT_STREAM, lambda error: named_sse(anthropic_error(error)), ping=stream.ping
        )
    reader = BlockReader()
    async with generate(context, spec) as generation:
        content = [_content(block) for block in await reader.collect(generation.deltas)]
    ending = {"usage": _usage(generation), "llamayard": generation.receipt()}
    return json_response({**message, "content": content, **_stop(context, reader.last, generation), **ending})


@router.post("/v1/messages/count_tokens", "/messages/count_tokens", body=CountRequest)
async def count_tokens(context: RequestContext) -> Response:
    """Count a conversation's tokens, as the model would read it."""
    body = await context.parse(CountRequest)
    return json_response(await count_input(context, await _spec(context, body)))


async def _spec(context: RequestContext, body: CountRequest) -> GenerationSpec:
    model = await resolve_model(context, body.model, "chat")
    return await prepare(
        context, lambda pictures: GenerationSpec(model, [body.job(pictures)], body.ignored(), _FIELD_NAMES)
    )


class _Stream:
    def __init__(self) -> None:
        self._started = False
        self._open_block: Block | None = None

    async def events(
        self, context: RequestContext, spec: GenerationSpec, message: Json
    ) -> AsyncGenerator[bytes, None]:
        reader = BlockReader()
        async with generate(context, spec) as generation:
            usage = {"input_tokens": generation.replies[0].accepted.prompt_tokens, "output_tokens": 0}
            begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            self._started = True
            yield named_sse({"type": "message_start", "message": message | begun})
            async for step in reader.steps(generation.deltas):
                self._open_block = None if step.action == "close" else step.block
                yield named_sse(_step_event(step))
        ending = {"delta": _stop(context, reader.last, generation), "usage": _usage(generation)}
        stop = {"type": "message_stop", "llamayard": generation.receipt()}
        yield named_sse({"type": "message_delta", **ending}) + named_sse(stop)

    def ping(self) -> bytes:
        # The first event must be `message_start`, whose token count is known only on acceptance.
        if not self._started:
            return sse_comment()
        ping = named_sse({"type": "ping"})
        # Anthropic's SDKs drop pings, so a timer above them is reset only by an empty delta.
        return ping + named_sse(_step_event(Step("add", self._open_block))) if self._open_block else ping


def _step_event(step: Step) -> Json:
    block = step.block
    if step.action == "add":
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: step.text}}
    if step.action == "open":
        return {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
    return {"type": "content_block_stop", "index": block.index}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}


def _input(arguments: str) -> Json:
    """Parse a call's arguments. If they were cut short, keep the complete members, as a client would."""
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_inf_nan=False, allow_partial=True), dict):
            return value
    return {}


def _stop(context: RequestContext, last: pb.Delta, generation: Generation) -> Json:
    if last.finish_reason == "length":
        reason = "model_context_window_exceeded" if _filled_context(context, generation) else "max_tokens"
    elif last.finish_reason == "tool_calls":
        reason = "tool_use"
    elif last.stop_string in generation.spec.jobs[0].sampling.stop:
        # One of the model's own stop words is just the end of its turn.
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _filled_context(context: RequestContext, generation: Generation) -> bool:
    """A reply that stopped inside a call is cut short too, but a shorter chat would not help it."""
    usage, sampling = generation.usage(), generation.spec.jobs[0].sampling
    if sampling.HasField("max_tokens") and usage.completion_tokens >= sampling.max_tokens:
        return False
    size = context.services.fleet.context_size(generation.spec.model)
    return size is not None and usage.prompt_tokens + usage.completion_tokens >= size


def _usage(generation: Generation) -> Json:
    """Anthropic counts cached tokens separately from the input tokens, not as part of them."""
    usage = generation.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
