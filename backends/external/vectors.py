"""Embeddings and reranking on an external backend."""

import math
import struct

from backends.errors import WorkerError
from backends.external.proxy_call import ProxyCall
from backends.protocol import localai_pb2 as wire
from backends.protocol import worker_pb2 as pb

PER_TOKEN = 2


def embed(proxy_call: ProxyCall) -> pb.Finished:
    job, link, prompt_tokens = proxy_call.call.request.embed, proxy_call.link, 0
    if job.truncate:
        proxy_call.ignored.append("truncate")
    for item in job.inputs:
        request = wire.PredictOptions(
            embedding_text=item.text,
            embedding_tokens=item.tokens,
            threads=proxy_call.spec.threads,
            identity=link.identity,
        )
        answer: wire.Vector = proxy_call.ask(link.stub.Embedding, request)
        if not answer.values or not all(map(math.isfinite, answer.values)):
            raise link.failure("its vector is empty or holds something that is not a number")
        if answer.layout == PER_TOKEN:
            raise link.failure(
                "it gives a vector for each token, not one for the text; switch its pooling on"
            )
        prompt_tokens += max(answer.prompt_tokens, 0)
        proxy_call.send(pb.Event(vectors=pb.Vectors(vectors=[packed(list(answer.values), job)])))
    return pb.Finished(prompt_tokens=prompt_tokens)


def packed(values: list[float], job: pb.Embed) -> bytes:
    if job.dimensions > len(values):
        raise WorkerError(
            "invalid_request",
            f"dimensions is {job.dimensions}, but this model's vectors have {len(values)}",
            f"Ask for at most {len(values)}",
            param="dimensions",
        )
    kept = values[: job.dimensions or None]
    length = (math.hypot(*kept) if job.normalize else 0) or 1
    return struct.pack(f"<{len(kept)}f", *(value / length for value in kept))


def rerank(proxy_call: ProxyCall) -> pb.Finished:
    job, link = proxy_call.call.request.rerank, proxy_call.link
    if job.truncate:
        proxy_call.ignored.append("truncate")
    count = len(job.documents)
    request = wire.RerankRequest(
        query=job.query, documents=job.documents, top_n=count, identity=link.identity
    )
    ranking: wire.Ranking = proxy_call.ask(link.stub.Rerank, request)
    scores = {entry.index: entry.score for entry in ranking.entries if math.isfinite(entry.score)}
    if scores.keys() != set(range(count)):
        raise link.failure(f"it did not give one score for each of the {count} documents")
    proxy_call.send(pb.Event(scores=pb.Scores(scores=[scores[index] for index in range(count)])))
    return pb.Finished(prompt_tokens=max(ranking.usage.total_tokens, 0))
