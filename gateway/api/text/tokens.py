"""Runs a tokenizer job."""

from collections.abc import Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.exchange import Exchange
from gateway.api.text.generation import Order
from gateway.api.text.wire import Json
from gateway.catalog import Model


async def run_tokenizer(
    exchange: Exchange, model: Model, job: pb.Tokenize, ignored: Sequence[str]
) -> tuple[pb.Finished, Json]:
    """Gives the result and the receipt."""
    async with exchange.run(model, pb.Request(tokenize=job)) as reply:
        async for _ in reply:
            pass
    return reply.finished, reply.receipt(ignored)


async def count_input(exchange: Exchange, order: Order) -> Json:
    """The size of a chat as the model would read it, in the shape that OpenAI and Anthropic share."""
    job = pb.Tokenize(chat=order.jobs[0].chat)
    result, receipt = await run_tokenizer(exchange, order.model, job, order.ignored)
    return {"input_tokens": result.prompt_tokens, "llamayard": receipt}
