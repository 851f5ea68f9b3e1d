"""Runs an embedding job for every dialect."""

from array import array
from dataclasses import dataclass
from typing import Final

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import run_request
from gateway.api.common.wire import Json
from gateway.api.http.context import RequestContext
from gateway.catalog import Model

# OpenAI's own limit.
MAX_INPUTS: Final = 2048
# Writing more vectors than this at once would delay other streams.
VECTORS_AT_ONCE: Final = 8


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: list[bytes]
    prompt_tokens: int
    receipt: Json


async def run_embedding(
    context: RequestContext,
    model: Model,
    request: pb.Request,
    ignored: list[str],
    keep_alive_s: float | None = None,
) -> Embeddings:
    context.drop_input()
    async with run_request(context, model, request, keep_alive_s) as reply:
        vectors = [vector async for event in reply for vector in event.vectors.vectors]
    return Embeddings(vectors, reply.finished.prompt_tokens, reply.receipt(ignored))


def as_numbers(vector: bytes) -> list[float]:
    return array("f", vector).tolist()
