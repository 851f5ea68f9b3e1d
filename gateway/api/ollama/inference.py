"""/api/chat and /api/generate."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import partial
from typing import Final

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.generation import Generation, GenerationSpec, JoinedDeltas, collect, generate, prepare
from gateway.api.common.listing import timestamp
from gateway.api.common.tools import arguments_object
from gateway.api.common.wire import Json, json_response, long_ndjson, ndjson, token_ids, token_logprobs
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import Chunk
from gateway.api.http.routing import Router
from gateway.api.http.streaming import stream_response
from gateway.api.ollama.common import (
    NDJSON,
    error_line,
    find_model,
    idle_receipt,
    load,
    look_up,
    nanoseconds,
    ollama_error,
    unload,
    unmet_keep_alive,
)
from gateway.api.ollama.request import ChatRequest, GenerateRequest
from gateway.catalog import Model
from gateway.errors import YardError

_FIELD_NAMES: Final = {
    "reasoning_effort": "think",
    "n_keep": "options.num_keep",
    **{name: f"options.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name},
}

router = Router(errors=ollama_error)


@router.post("/api/chat", body=ChatRequest)
async def chat(context: RequestContext) -> Response:
    """Answer a conversation. With no messages, load or unload the model."""
    body = await context.parse(ChatRequest)
    answer = _Answer(context, body)
    return await (answer.generate("chat") if body.messages else answer.load_or_unload())


@router.post("/api/generate", body=GenerateRequest)
async def generate_text(context: RequestContext) -> Response:
    """Answer a prompt. With none, load or unload the model."""
    body = await context.parse(GenerateRequest)
    answer = _Answer(context, body)
    has_input = body.prompt or body.suffix or body.images
    return await (answer.generate("completion") if has_input else answer.load_or_unload())


class _Answer:
    def __init__(self, context: RequestContext, body: ChatRequest | GenerateRequest) -> None:
        self._context, self._body = context, body
        self._started = time.monotonic()

    async def load_or_unload(self) -> Response:
        context, body = self._context, self._body
        if body.keep_alive == 0:
            await unload(context, await look_up(context, body.model))
            reason, receipt = "unload", idle_receipt(context, body.unknown())
        else:
            model = await self._model()
            reason, receipt = "load", await load(context, model, body.keep_alive, body.unknown())
            receipt["ignored"] += self._unmet_options(model)
        ending = {"done": True, "done_reason": reason, "llamayard": receipt}
        return json_response(self._chunk(pb.Delta()) | ending)

    async def generate(self, ability: str) -> Response:
        context, body = self._context, self._body
        model = await self._model(ability)
        if body.think and "thinking" not in model.abilities:
            cause = f'"{body.model}" does not support thinking'
            raise YardError("unsupported_operation", cause, "Leave out think", param="think")
        spec = await prepare(context, partial(self._spec, model))
        if body.stream:
            return await stream_response(context, self._lines(spec), NDJSON, error_line, ping=self._ping)
        async with generate(context, spec) as generation:
            [whole] = await collect(_whole_calls(generation.deltas), 1)
        return json_response(self._chunk(whole) | self._ending(whole, generation))

    async def _model(self, ability: str | None = None) -> Model:
        model = await find_model(self._context, self._body.model, ability)
        # A larger context needs a new worker.
        may_reload = self._context.caller.manages or not model.pinned
        return self._body.options.widen(model) if may_reload else model

    def _spec(self, model: Model, attachments: Attachments) -> GenerationSpec:
        body = self._body
        job = body.translate(model, attachments)
        ignored = body.ignored() + unmet_keep_alive(model, body.keep_alive)
        return GenerationSpec(model, [job], ignored, _FIELD_NAMES, body.keep_alive)

    async def _lines(self, spec: GenerationSpec) -> AsyncGenerator[Chunk, None]:
        delta = pb.Delta()
        async with generate(self._context, spec) as generation:
            yield b""
            async for delta in _whole_calls(generation.deltas):
                if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
                    yield long_ndjson(self._chunk(delta))
        yield long_ndjson(self._chunk(pb.Delta()) | self._ending(delta, generation))

    def _ping(self) -> bytes:
        """NDJSON has no comments, and clients parse even a blank line, so this is a chunk with no text."""
        return ndjson(self._chunk(pb.Delta()))

    def _chunk(self, delta: pb.Delta) -> Json:
        chunk: Json = {"model": self._body.model, "created_at": timestamp(time.time())}
        if isinstance(self._body, ChatRequest):
            fields = chunk["message"] = {"role": "assistant", "content": delta.text}
        else:
            fields = chunk
            fields["response"] = delta.text
        if delta.reasoning:
            fields["thinking"] = delta.reasoning
        if delta.tool_calls:
            fields.update({"tool_calls": [_tool_call(call) for call in delta.tool_calls]})
        if delta.logprobs:
            chunk["logprobs"] = token_logprobs(delta.logprobs)
        chunk["done"] = False
        return chunk

    def _ending(self, last: pb.Delta, generation: Generation) -> Json:
        receipt, finished = generation.receipt(), generation.replies[0].finished
        receipt["ignored"] += self._unmet_options(generation.spec.model)
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            **({"context": token_ids(finished.tokens)} if finished.tokens else {}),
            "total_duration": nanoseconds((time.monotonic() - self._started) * 1000),
            "load_duration": nanoseconds(receipt["load_ms"]),
            "prompt_eval_count": finished.prompt_tokens,
            "prompt_eval_duration": nanoseconds(finished.prefill_ms),
            "eval_count": finished.completion_tokens,
            "eval_duration": nanoseconds(finished.decode_ms),
            "llamayard": receipt,
        }

    def _unmet_options(self, model: Model) -> list[str]:
        options = self._body.options
        context_size = self._context.services.fleet.context_size(model) if options.num_ctx else None
        return list(options.unmet(model, context_size or model.spec.llama.context_size))


async def _whole_calls(deltas: AsyncIterator[pb.Delta]) -> AsyncIterator[pb.Delta]:
    """Ollama sends each call in one piece, so their deltas are held back until the reply ends."""
    held = JoinedDeltas(0)
    async for delta in deltas:
        if delta.tool_calls:
            held.add(pb.Delta(tool_calls=delta.tool_calls))
            delta.ClearField("tool_calls")
        if delta.finish_reason:
            for call_delta in _finished_calls(held.whole(), delta.finish_reason == "length"):
                yield call_delta
        yield delta


def _finished_calls(joined: pb.Delta, is_cut: bool) -> Iterator[pb.Delta]:
    for call in joined.tool_calls:
        if arguments_object(call.arguments) is None or (is_cut and not call.arguments):
            # Ollama's arguments must be an object, so anything else that the model wrote is sent as text.
            yield pb.Delta(text=f"{call.name}({call.arguments}")
        else:
            yield pb.Delta(tool_calls=[call])


def _tool_call(call: pb.ToolCallDelta) -> Json:
    function = {"index": call.index, "name": call.name, "arguments": arguments_object(call.arguments)}
    return {"id": call.id, "function": function}
