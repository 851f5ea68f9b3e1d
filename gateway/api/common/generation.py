"""Runs a dialect's translated request. Streams read its deltas; a whole reply is those deltas, collected."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Final

from backends.protocol import worker_pb2 as pb
from gateway.api.common.attachments import Attachments
from gateway.api.common.dispatch import run_request
from gateway.api.common.timings import timings
from gateway.api.common.wire import Json
from gateway.api.http.context import RequestContext
from gateway.catalog import Model
from gateway.errors import YardError
from gateway.fleet import Reply
from gateway.fleet.fleet import PART_MARK

# How many deltas of a multi-prompt request may be buffered for a slow client.
_BUFFERED_DELTAS: Final = 64
_SUMMED: Final = ("prefill_ms", "decode_ms", "cached_tokens", "trimmed_tokens")


@dataclass(frozen=True)
class GenerationSpec:
    """What a dialect asks for: one job, or one for each prompt of a list."""

    model: Model
    jobs: Sequence[pb.Generate]
    ignored: Sequence[str] = ()
    # The dialect's names for the fields that a worker may report as ignored.
    field_names: Mapping[str, str] = field(default_factory=dict)
    keep_alive_s: float | None = None
    # Set if the body is large. The jobs are then part of these, so that a waiting request is held once.
    requests: Sequence[pb.Request] = ()

    def request(self, index: int) -> pb.Request:
        return self.requests[index] if self.requests else pb.Request(generate=self.jobs[index])

    @property
    def choice_count(self) -> int:
        return sum(job.n or 1 for job in self.jobs)


async def prepare(
    context: RequestContext, translate: Callable[[Attachments], GenerationSpec]
) -> GenerationSpec:
    """Run a dialect's translation, off the event loop if the request is large, and fetch its pictures.

    After this, a large body no longer has its input.
    """
    attachments = Attachments(context.services.settings)

    def read() -> GenerationSpec:
        spec = translate(attachments)
        attachments.load(spec.jobs[0].chat, can_see="vision" in spec.model.abilities)
        context.drop_input()
        return replace(spec, ignored=list(dict.fromkeys([*spec.ignored, *attachments.ignored])))

    spec = await asyncio.to_thread(read) if context.is_large else read()
    await attachments.fetch()
    if not context.is_large:
        return spec
    requests = [pb.Request(generate=job) for job in spec.jobs]
    return replace(spec, jobs=[request.generate for request in requests], requests=requests)


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class Generation:
    """An accepted request. Read `deltas` or call `collect` once; usage and receipt are then complete."""

    def __init__(
        self, spec: GenerationSpec, replies: Mapping[int, Reply], deltas: AsyncIterator[pb.Delta]
    ) -> None:
        self.spec = spec
        # By the index of their job. A list's later jobs are added as they are accepted.
        self.replies = replies
        self.deltas = deltas

    async def collect(self) -> list[pb.Delta]:
        """Wait for the end, and return each choice as one delta."""
        return await collect(self.deltas, self.spec.choice_count)

    def usage(self) -> Usage:
        ends = [reply.finished for reply in self.replies.values()]
        return Usage(
            prompt_tokens=sum(end.prompt_tokens for end in ends),
            completion_tokens=sum(end.completion_tokens for end in ends),
            cached_tokens=sum(end.cached_tokens for end in ends),
            reasoning_tokens=sum(end.reasoning_tokens for end in ends),
        )

    def timings(self) -> Json:
        return timings([reply.finished for reply in self.replies.values()], self.spec.choice_count)

    def receipt(self) -> Json:
        receipts = [reply.receipt() for _, reply in sorted(self.replies.items())]
        reported = (name for receipt in receipts for name in receipt["ignored"])
        ignored = [*self.spec.ignored, *(self.spec.field_names.get(name, name) for name in reported)]
        totals = {name: round(sum(receipt[name] for receipt in receipts), 3) for name in _SUMMED}
        return receipts[0] | totals | {"ignored": list(dict.fromkeys(ignored))}


class JoinedDeltas:
    """One choice's deltas as one. Each is taken in as it comes, so that the end has little left to do."""

    def __init__(self, choice: int) -> None:
        self._whole = pb.Delta(choice=choice)
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: dict[int, list[pb.ToolCallDelta]] = {}

    def add(self, delta: pb.Delta) -> None:
        self._reasoning.append(delta.reasoning)
        self._text.append(delta.text)
        for piece in delta.tool_calls:
            self._calls.setdefault(piece.index, []).append(piece)
        if delta.logprobs or delta.tokens:
            self._whole.logprobs.extend(delta.logprobs)
            self._whole.tokens.extend(delta.tokens)
        if delta.finish_reason:
            self._whole.finish_reason, self._whole.stop_string = delta.finish_reason, delta.stop_string

    def whole(self) -> pb.Delta:
        """Call it once."""
        self._whole.reasoning, self._whole.text = "".join(self._reasoning), "".join(self._text)
        self._whole.tool_calls.extend(map(_join_call, self._calls.values()))
        return self._whole


async def collect(deltas: AsyncIterator[pb.Delta], choice_count: int) -> list[pb.Delta]:
    choices = [JoinedDeltas(index) for index in range(choice_count)]
    async for delta in deltas:
        choices[delta.choice].add(delta)
    return [choice.whole() for choice in choices]


def _join_call(pieces: Sequence[pb.ToolCallDelta]) -> pb.ToolCallDelta:
    first = pieces[0]
    arguments = "".join(piece.arguments for piece in pieces)
    return pb.ToolCallDelta(index=first.index, id=first.id, name=first.name, arguments=arguments)


@asynccontextmanager
async def generate(context: RequestContext, spec: GenerationSpec) -> AsyncIterator[Generation]:
    """Enters once the worker has accepted every job, so that any refusal comes before the reply starts."""
    if len(spec.jobs) == 1:
        async with run_request(context, spec.model, spec.request(0), spec.keep_alive_s) as reply:
            yield Generation(spec, {0: reply}, (event.delta async for event in reply))
        return
    merger = _Merger(context, spec)
    runners = [asyncio.create_task(merger.run_waiting()) for _ in range(spec.model.spec.parallel or 1)]
    try:
        yield Generation(spec, await merger.admitted(), merger.deltas())
    finally:
        for runner in runners:
            runner.cancel()
        await asyncio.wait(runners)


class _Merger:
    """Runs the jobs of a prompt list a few at a time, so that one request cannot fill the queue."""

    def __init__(self, context: RequestContext, spec: GenerationSpec) -> None:
        self._context = context
        self._spec = spec
        self._waiting = deque(enumerate(spec.jobs))
        self._unfinished = len(spec.jobs)
        self._replies: dict[int, Reply] = {}
        self._early: deque[pb.Delta] = deque()
        # None says that a job was accepted or has finished.
        self._events: asyncio.Queue[pb.Delta | Exception | None] = asyncio.Queue(_BUFFERED_DELTAS)

    async def run_waiting(self) -> None:
        try:
            while self._waiting:
                await self._run(*self._waiting.popleft())
        except Exception as error:
            self._waiting.clear()
            if isinstance(error, YardError) and error.code == "worker_crashed":
                # Even if this job is a bystander, a retry would also send the others of its list.
                error = error.with_retryable(False)
            await self._events.put(error)

    async def _run(self, index: int, job: pb.Generate) -> None:
        request = self._spec.request(index)
        request.id = f"{self._context.id}{PART_MARK}{index}" if index else ""
        async with run_request(self._context, self._spec.model, request, self._spec.keep_alive_s) as reply:
            self._replies[index] = reply
            await self._events.put(None)
            async for event in reply:
                event.delta.choice += index * (job.n or 1)
                await self._events.put(event.delta)
        self._unfinished -= 1
        await self._events.put(None)

    async def _next(self) -> Iterable[pb.Delta]:
        event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        return () if event is None else (event,)

    async def admitted(self) -> Mapping[int, Reply]:
        """Wait until every job is accepted or one has written. Until then a refusal keeps its status."""
        while not self._early and len(self._replies) < len(self._spec.jobs):
            self._early.extend(await self._next())
        return self._replies

    async def deltas(self) -> AsyncIterator[pb.Delta]:
        while self._early:
            yield self._early.popleft()
        while self._unfinished or not self._events.empty():
            for delta in await self._next():
                yield delta
