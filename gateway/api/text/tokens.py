"""Runs a tokenizer job."""

from collections.abc import Sequence

from backends.protocol import worker_pb2 as pb
from gateway.api.exchange import Exchange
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
