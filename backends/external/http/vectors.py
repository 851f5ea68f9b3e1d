"""Embeddings and reranking on an OpenAI-compatible server."""

from itertools import groupby
from typing import Final

from backends.external.http import engines, wire
from backends.external.http.client import Json
from backends.external.http.counts import BYTES_PER_TOKEN
from backends.external.http.proxy_call import ProxyCall
from backends.external.vectors import packed
from backends.protocol import worker_pb2 as pb

# Few enough for a reply to stay within its limits of size and time.
BATCH_INPUTS: Final = 32


async def embed(proxy_call: ProxyCall) -> pb.Finished:
    job, client, prompt_tokens = proxy_call.call.request.embed, proxy_call.client, 0
    body = _shared_fields(proxy_call, job.truncate) | {"encoding_format": "float"}
    # A list may hold texts or token ids, but not both.
    for _, group in groupby(job.inputs, key=lambda item: bool(item.tokens)):
        items = list(group)
        for start in range(0, len(items), BATCH_INPUTS):
            batch = items[start : start + BATCH_INPUTS]
            inputs = [list(item.tokens) or item.text for item in batch]
            reply = await client.ask("/embeddings", body | {"input": inputs}, wire.Embeddings)
            found = sorted(reply.data, key=lambda each: each.index)
            if [each.index for each in found] != list(range(len(batch))):
                raise client.failures.broken(f"did not give one vector for each of the {len(batch)} inputs")
            # Few servers can shorten a vector, so `dimensions` is applied here.
            vectors = [packed(each.embedding, job) for each in found]
            prompt_tokens += _tokens(proxy_call, reply.usage, sum(item.ByteSize() for item in batch))
            if not proxy_call.is_accepted:
                # This is what a cancelled request counts, so it must cover the batches that are to come.
                later_bytes = sum(item.ByteSize() for item in job.inputs[len(batch) :])
                proxy_call.accept(prompt_tokens + later_bytes // BYTES_PER_TOKEN)
            await proxy_call.send(pb.Event(vectors=pb.Vectors(vectors=vectors)))
    return pb.Finished(prompt_tokens=prompt_tokens)


async def rerank(proxy_call: ProxyCall) -> pb.Finished:
    job, client = proxy_call.call.request.rerank, proxy_call.client
    count = len(job.documents)
    body = _shared_fields(proxy_call, job.truncate) | {
        "query": job.query,
        "documents": list(job.documents),
        "top_n": count,
    }
    reply = await client.ask("/rerank", body, wire.Ranking)
    scores = {each.index: each.relevance_score for each in reply.results}
    if scores.keys() != set(range(count)):
        raise client.failures.broken(f"did not give one score for each of the {count} documents")
    prompt_tokens = _tokens(proxy_call, reply.usage, job.ByteSize())
    proxy_call.accept(prompt_tokens)
    await proxy_call.send(pb.Event(scores=pb.Scores(scores=[scores[index] for index in range(count)])))
    return pb.Finished(prompt_tokens=prompt_tokens)


def _shared_fields(proxy_call: ProxyCall, truncate: bool) -> Json:
    upstream = proxy_call.upstream
    fields: Json = {"model": upstream.model}
    if upstream.engine is engines.LLAMAYARD:
        fields["truncate"] = truncate
    elif truncate and upstream.engine is engines.VLLM:
        fields["truncate_prompt_tokens"] = -1
    elif truncate:
        proxy_call.ignored.append("truncate")
    return fields


def _tokens(proxy_call: ProxyCall, usage: wire.Usage | None, size_bytes: int) -> int:
    if usage and (count := usage.prompt_tokens or usage.total_tokens):
        return count
    proxy_call.ignored.append("usage")
    return size_bytes // BYTES_PER_TOKEN + 1
