"""Chats and completions on an OpenAI-compatible server."""

import asyncio
import time
from contextlib import aclosing
from typing import Final

from backends.errors import WorkerError
from backends.external.http import bodies, engines, tokens, wire
from backends.external.http.choices import ChoiceReader
from backends.external.http.client import Json
from backends.external.http.counts import Counts, estimate_prompt
from backends.external.http.proxy_call import ProxyCall
from backends.prompt.planner import merged_sampling
from backends.protocol import worker_pb2 as pb

# A server that overruns its limit is cut off. Only bytes can be counted here; tokens average far fewer.
MAX_TOKEN_BYTES: Final = 64
SPARE_BYTES: Final = 64 * 1024
DEFAULT_MAX_TOKENS: Final = 262_144
MAX_IGNORED: Final = 64


async def generate(proxy_call: ProxyCall) -> pb.Finished:
    job, upstream = proxy_call.call.request.generate, proxy_call.upstream
    sampling = merged_sampling(upstream.spec.sampling, job.sampling)
    # Encoding pictures would hold up the other streams.
    body = await asyncio.to_thread(bodies.generation_body, proxy_call, sampling)
    finished, count = pb.Finished(), job.n or 1
    if upstream.engine is engines.VLLM and upstream.context_size:
        await _generate_within_context(proxy_call, body | {"n": count}, finished)
    elif upstream.engine.takes_n:
        await _Stream(proxy_call, body | {"n": count}, finished).run()
    else:
        for index in range(count):
            seed = {"seed": body["seed"] + index} if "seed" in body else {}
            await _Stream(proxy_call, body | seed, finished, first_choice=index).run()
    return finished


async def _generate_within_context(proxy_call: ProxyCall, body: Json, finished: pb.Finished) -> None:
    """vLLM refuses a limit that the context has no room for, and ends a completion without one at 16."""
    upstream = proxy_call.upstream
    if "max_tokens" in body or "messages" in body:
        try:
            await _Stream(proxy_call, body, finished).run()
            return
        except WorkerError as error:
            if error.code != "context_length_exceeded" or proxy_call.is_accepted or "max_tokens" not in body:
                raise
    limit = body.pop("max_tokens", upstream.context_size)
    if prompt := body.get("prompt"):
        ids = await tokens.encode(proxy_call, prompt, add_special=True) if isinstance(prompt, str) else prompt
        body["max_tokens"] = min(limit, max(upstream.context_size - len(ids), 1))
    await _Stream(proxy_call, body, finished).run()


class _Stream:
    """One request to the server, which gives one or all of the choices."""

    def __init__(
        self, proxy_call: ProxyCall, body: Json, finished: pb.Finished, first_choice: int = 0
    ) -> None:
        self._proxy_call, self._body, self._finished = proxy_call, body, finished
        self._job = job = proxy_call.call.request.generate
        self._failures, upstream = proxy_call.client.failures, proxy_call.upstream
        self._indexes = range(first_choice, first_choice + body.get("n", 1))
        self._readers = [ChoiceReader(index, job, self._failures) for index in self._indexes]
        self._counts = Counts(estimate_prompt(job), by_choice=upstream.engine is engines.VLLM)
        limit = body.get("max_tokens") or upstream.context_size or DEFAULT_MAX_TOKENS
        limit += job.completion.ByteSize() if "echo" in body else 0
        self._bytes_left = (limit * MAX_TOKEN_BYTES + SPARE_BYTES) * len(self._readers)
        self._has_begun = False
        self._prefilled = -1

    async def run(self) -> None:
        http = self._proxy_call.upstream.spec.http
        path = "/chat/completions" if "messages" in self._body else "/completions"
        patience_s, advanced_at = http.stall_timeout_s + http.queue_timeout_s, time.monotonic()
        async with aclosing(self._proxy_call.client.chunks(path, self._body)) as chunks:
            async for chunk in chunks:
                if await self._take(chunk):
                    advanced_at = time.monotonic()
                elif time.monotonic() - advanced_at > patience_s:
                    raise self._failures.silent(f"sent only pings for {patience_s:g} s", "QUEUE_TIMEOUT")
        if not all(reader.finish_reason for reader in self._readers):
            raise self._failures.broken("ended its stream before the reply was complete")
        self._counts.add_to(self._finished)
        self._proxy_call.ignored += self._not_honoured()

    async def _take(self, chunk: wire.Chunk) -> bool:
        """True if the work has advanced."""
        proxy_call, call = self._proxy_call, self._proxy_call.call
        if chunk.verbose:
            self._readers[0].stop_string = chunk.verbose.stopping_word
        deltas = [delta for choice in chunk.choices or () if (delta := self._read(choice))]
        self._counts.add(chunk, pieces=sum(bool(_size(delta)) for delta in deltas))
        call.completion_tokens = self._finished.completion_tokens + self._counts.completion_tokens
        if not self._finished.prompt_tokens:
            call.cached_tokens = self._counts.cached_tokens
        if chunk.llamayard:
            proxy_call.ignored += map(self._failures.quote, chunk.llamayard.ignored[:MAX_IGNORED])
        if chunk.choices and not self._has_begun:
            self._has_begun = True
            proxy_call.accept(self._counts.prompt_tokens)
            if bodies.echoes_itself(self._job):
                deltas[:0] = (
                    pb.Delta(choice=i, text=self._job.completion.prompt.text) for i in self._indexes
                )
        for delta in deltas:
            await proxy_call.send(pb.Event(delta=delta))
        if chunk.prompt_progress and chunk.prompt_progress.processed > self._prefilled:
            self._prefilled = chunk.prompt_progress.processed
            return True
        return bool(deltas)

    def _read(self, choice: wire.Choice) -> pb.Delta | None:
        if choice.index >= len(self._readers):
            raise self._failures.broken(f"sent choice {choice.index}, which was not asked for")
        if delta := self._readers[choice.index].read(choice):
            self._bytes_left -= max(_size(delta), len(delta.logprobs), 1)
            if self._bytes_left < 0:
                raise self._failures.broken("went on far beyond the limit on its reply's tokens")
        return delta

    def _not_honoured(self) -> list[str]:
        job, readers = self._job, self._readers
        dropped = {
            "usage": not self._counts.is_exact,
            "logprobs": job.HasField("top_logprobs")
            and not any(each.has_logprobs for each in readers)
            and any(each.has_text or each.call_count for each in readers),
            "tool_choice": self._body.get("tool_choice") == "required"
            and any(each.finish_reason == "stop" for each in readers),
            "parallel_tool_calls": self._body.get("parallel_tool_calls") is False
            and any(each.call_count > 1 for each in readers),
        }
        return [name for name, is_dropped in dropped.items() if is_dropped]


def _size(delta: pb.Delta) -> int:
    return (
        len(delta.text)
        + len(delta.reasoning)
        + sum(len(call.name + call.arguments) for call in delta.tool_calls)
    )
