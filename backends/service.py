"""The gRPC service in front of a backend."""

import asyncio
import hmac
import importlib
import runpy
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from backends.base import Backend
from backends.call import Call, describe
from backends.call_progress import CallProgress
from backends.errors import WorkerError
from backends.markers import AUTHORIZATION, LAST_EVENTS, RECEIVED
from backends.protocol import worker_pb2 as pb
from backends.threads.governor import governor
from backends.throttle import Throttle

Context = grpc.aio.ServicerContext[Any, Any]
Writer = Callable[[list[pb.Event]], Awaitable[None]]

# Generating needs the ability that its input is named after: chat or completion.
ABILITY_OF_JOB = {
    "tokenize": "tokenize",
    "embed": "embeddings",
    "rerank": "rerank",
    "transcribe": "transcription",
    "speak": "speech",
    "draw": "image",
}


def create_backend(entry: str) -> Backend:
    """Instantiate `package.module:Class` or `/path/file.py:Class`."""
    where, _, name = entry.rpartition(":")
    names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    backend: Backend = names[name]()
    return backend


class Service:
    def __init__(self, entry: str) -> None:
        self._entry = entry
        # Oldest first.
        self._calls: dict[Call, None] = {}
        self._call_progress = CallProgress()
        self._throttle = Throttle()
        self.backend: Backend | None = None
        # Once it is set, the streams that are still open take no more requests.
        self.is_stopping = False

    async def Load(self, spec: pb.ModelSpec, context: Context) -> None:
        events: asyncio.Queue[pb.LoadEvent] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(event: pb.LoadEvent) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        threading.Thread(target=self._load, args=(spec, post), name="load", daemon=True).start()
        while True:
            event = await events.get()
            # If progress reports have piled up, only the latest is worth sending.
            while not events.empty():
                event = events.get_nowait()
            await context.write(event)
            if not event.HasField("progress"):
                return

    async def GetStatus(self, _request: pb.StatusRequest, _context: Context) -> pb.Status:
        status = self.backend.status() if self.backend else pb.Status()
        status.steps += self._call_progress.steps(self._calls, status.busy)
        status.threads = status.threads or governor.in_use
        # Only a slow reader excuses open calls from advancing, whatever the backend believes.
        status.busy |= bool(self._calls) and not any(call.urgent for call in self._calls)
        for call in self._calls:
            status.requests.add(id=call.request.id, phase=call.phase, **_counts(call))
        return status

    async def Run(self, request: pb.Request, context: Context) -> None:
        async def write(events: list[pb.Event]) -> None:
            for event in events:
                await context.write(event)

        backend = await self._loaded_backend(context)
        await context.send_initial_metadata(((RECEIVED, "1"),))
        await self._run(backend, request, write)

    async def RunMany(self, _requests: object, context: Context) -> None:
        def write(events: list[pb.Event]) -> Awaitable[None]:
            return context.write(pb.Events(events=events))

        backend = await self._loaded_backend(context)
        await context.send_initial_metadata(())
        while isinstance(request := await context.read(), pb.Request) and not self.is_stopping:
            await write([])
            await self._run(backend, request, write)
            # An idle stream must not keep a recording or a picture in memory.
            del request

    async def _loaded_backend(self, context: Context) -> Backend:
        if self.backend is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Run was called before Load")
        return self.backend

    async def _run(self, backend: Backend, request: pb.Request, write: Writer) -> None:
        ready = asyncio.Event()
        call = Call(request, partial(asyncio.get_running_loop().call_soon_threadsafe, ready.set))
        self._calls[call] = None
        self._throttle.open(call)
        try:
            try:
                self._check_ability(request)
                backend.submit(call)
            except Exception as error:
                call.fail(error)
            await self._relay(call, ready, write)
        finally:
            del self._calls[call]
            self._call_progress.ended += 1
            self._throttle.close(call)
            call.cancel()

    def _check_ability(self, request: pb.Request) -> None:
        """Only an operator's own backend knows what it can do. One that names nothing is sent everything."""
        job = request.WhichOneof("job") or ""
        ability = ABILITY_OF_JOB.get(job) or request.generate.WhichOneof("input")
        if ability and self._abilities and ability not in self._abilities:
            cause = f"{self._name!r} does not support {ability}; it can do: {', '.join(self._abilities)}"
            raise WorkerError(
                "unsupported_operation", cause, f"Name a model that supports {ability}", "model"
            )

    def _load(self, spec: pb.ModelSpec, post: Callable[[pb.LoadEvent], object]) -> None:
        def progress(phase: str, fraction: float) -> None:
            if self.backend is None:
                post(pb.LoadEvent(progress=pb.Progress(phase=phase, fraction=fraction)))

        try:
            progress("importing", 0)
            backend = create_backend(self._entry)
            loaded = backend.load(spec, progress)
            self._name, self._abilities, self.backend = spec.name, sorted(loaded.abilities), backend
            post(pb.LoadEvent(loaded=loaded))
        except Exception as error:
            post(pb.LoadEvent(error=describe(error)))

    async def _relay(self, call: Call, ready: asyncio.Event, write: Writer) -> None:
        while True:
            await ready.wait()
            ready.clear()
            events = self._throttle.take(call)
            for count, event in enumerate(events, start=1):
                if event.WhichOneof("kind") in LAST_EVENTS:
                    await write(events[:count])
                    return
            if events:
                if events[-1].HasField("delta"):
                    events[-1].progress.CopyFrom(pb.RequestStatus(**_counts(call)))
                await write(events)


def _counts(call: Call) -> dict[str, Any]:
    return {"completion_tokens": call.completion_tokens, "cached_tokens": call.cached_tokens}


class RequireSecret(grpc.aio.ServerInterceptor):
    """Refuses a call without the launch's secret, before its message is read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        given = dict(details.invocation_metadata).get(AUTHORIZATION, "")
        if hmac.compare_digest(str(given).encode(), self._secret):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: Context) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "This worker answers only the gateway that started it"
    )
