"""/completion and /infill."""

from collections import Counter
from collections.abc import AsyncGenerator

from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import resolve_model
from gateway.api.common.generation import GenerationSpec, generate, prepare
from gateway.api.common.wire import EVENT_STREAM, json_response, long_sse, sse
from gateway.api.http.context import RequestContext
from gateway.api.http.long_json import Chunk
from gateway.api.http.routing import Router
from gateway.api.http.streaming import stream_response
from gateway.api.llama_server.errors import llama_server_error
from gateway.api.llama_server.reply import piece, result, select
from gateway.api.llama_server.request import CompletionRequest, InfillRequest, Settings

router = Router(errors=llama_server_error)


@router.post("/completion", body=CompletionRequest)
async def complete(context: RequestContext) -> Response:
    """Continue a raw prompt, or each prompt of a list."""
    return await _answer(context, await context.parse(CompletionRequest), "completion")


@router.post("/infill", body=InfillRequest)
async def infill(context: RequestContext) -> Response:
    """Write the code between a prefix and a suffix."""
    return await _answer(context, await context.parse(InfillRequest), "infill")


async def _answer(context: RequestContext, body: Settings, ability: str) -> Response:
    model = await resolve_model(context, body.model, ability)
    spec = await prepare(context, lambda _: GenerationSpec(model, body.jobs(), body.ignored()))
    if body.stream:
        events = _events(context, body, spec)
        return await stream_response(
            context, events, EVENT_STREAM, lambda error: sse(llama_server_error(error))
        )
    async with generate(context, spec) as generation:
        choices = await generation.collect()
    results = [select(result(generation, last, "\n" in last.text), body.response_fields) for last in choices]
    return json_response(results if len(results) > 1 else results[0])


async def _events(
    context: RequestContext, body: Settings, spec: GenerationSpec
) -> AsyncGenerator[Chunk, None]:
    endings: list[pb.Delta] = []
    predicted: Counter[int] = Counter()
    with_new_line: set[int] = set()
    async with generate(context, spec) as generation:
        yield b""
        async for delta in generation.deltas:
            index = delta.choice
            predicted[index] += len(delta.tokens)
            if "\n" in delta.text:
                with_new_line.add(index)
            if delta.text or delta.tokens or delta.logprobs:
                evaluated = generation.replies[index].accepted.prompt_tokens
                yield long_sse(
                    piece(delta) | {"tokens_predicted": predicted[index], "tokens_evaluated": evaluated}
                )
            if reason := delta.finish_reason:
                endings.append(pb.Delta(choice=index, finish_reason=reason, stop_string=delta.stop_string))
    for last in endings:
        yield sse(select(result(generation, last, last.choice in with_new_line), body.response_fields))
