"""Runs an embedding job and writes its vectors as JSON, for every dialect."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from pydantic_core import to_json
from starlette.responses import Response

from backends.protocol import worker_pb2 as pb
from gateway.api.common.dispatch import run_request
from gateway.api.common.wire import Json
from gateway.api.http.context import RequestContext
from gateway.catalog import Model

# OpenAI's own limit.
MAX_INPUTS: Final = 2048
# Writing more vectors than this on the event loop would delay other streams.
_INLINE_VECTORS: Final = 4


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: list[bytes]
    prompt_tokens: int
    receipt: Json


async def run_embedding(
    context: RequestContext,
    model: Model,
    job: pb.Embed,
    ignored: list[str],
    keep_alive_s: float | None = None,
) -> Embeddings:
    async with run_request(context, model, pb.Request(embed=job), keep_alive_s) as reply:
        vectors = [vector async for event in reply for vector in event.vectors.vectors]
    return Embeddings(vectors, reply.finished.prompt_tokens, reply.receipt(ignored))


def as_json_numbers(vector: bytes) -> bytes:
    return to_json(array("f", vector).tolist())


async def vectors_response(
    key: str, vectors: Sequence[bytes], encode: Callable[[int, bytes], bytes], rest: Json
) -> Response:
    """Encode one vector at a time, because a single call for all of them would hold the GIL throughout."""

    def write() -> bytes:
        items = b",".join(encode(index, vector) for index, vector in enumerate(vectors))
        return b"{%b:[%b],%b" % (to_json(key), items, to_json(rest)[1:])

    content = write() if len(vectors) <= _INLINE_VECTORS else await asyncio.to_thread(write)
    return Response(content, media_type="application/json")
