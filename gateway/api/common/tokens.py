"""Runs a tokenizer job."""

from collections.abc import Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import run_request
from gateway.api.common.generation import GenerationSpec
from gateway.api.common.wire import Json
from gateway.api.http.context import RequestContext
from gateway.catalog import Model


async def run_tokenizer(
    context: RequestContext, model: Model, request: pb.Request, ignored: Sequence[str]
) -> tuple[pb.Finished, Json]:
    """Return the result and the receipt."""
    context.drop_input()
    async with run_request(context, model, request) as reply:
        async for _ in reply:
            pass
    return reply.finished, reply.receipt(ignored)


def counting_request(spec: GenerationSpec) -> pb.Request:
    """It has a copy of the chat, so let `spec` go before waiting."""
    return pb.Request(tokenize=pb.Tokenize(chat=spec.jobs[0].chat))


async def count_input(context: RequestContext, spec: GenerationSpec) -> Json:
    """Count a chat's prompt tokens, in the response format that OpenAI and Anthropic share."""
    model, request, ignored = spec.model, counting_request(spec), spec.ignored
    del spec
    result, receipt = await run_tokenizer(context, model, request, ignored)
    return {"input_tokens": result.prompt_tokens, "llamayard": receipt}
