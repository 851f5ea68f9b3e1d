"""Runs a tokenizer job."""

from collections.abc import Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import run_request
from gateway.api.common.generation import GenerationSpec
from gateway.api.common.wire import Json
from gateway.api.http.context import RequestContext
from gateway.catalog import Model


async def run_tokenizer(
    context: RequestContext, model: Model, job: pb.Tokenize, ignored: Sequence[str]
) -> tuple[pb.Finished, Json]:
    """Return the result and the receipt."""
    context.drop_input()
    async with run_request(context, model, pb.Request(tokenize=job)) as reply:
        async for _ in reply:
            pass
    return reply.finished, reply.receipt(ignored)


async def count_input(context: RequestContext, spec: GenerationSpec) -> Json:
    """Count a chat's prompt tokens, in the response format that OpenAI and Anthropic share."""
    job = pb.Tokenize(chat=spec.jobs[0].chat)
    result, receipt = await run_tokenizer(context, spec.model, job, spec.ignored)
    return {"input_tokens": result.prompt_tokens, "llamayard": receipt}
