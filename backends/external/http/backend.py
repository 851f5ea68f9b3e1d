"""Runs each request as a task on one event loop; the server decides how many go at once."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import Final

from backends.base import Backend, Progress
from backends.call import Call
from backends.errors import WorkerError
from backends.external.http import generation, tokens, vectors
from backends.external.http.proxy_call import ProxyCall
from backends.external.http.upstream import Upstream
from backends.external.link import PLACEMENT, refuse_gpu_required
from backends.protocol import worker_pb2 as pb

# By the field of `Request.job`.
JOBS: Final[dict[str, Callable[[ProxyCall], Awaitable[pb.Finished]]]] = {
    "generate": generation.generate,
    "tokenize": tokens.tokenize,
    "embed": vectors.embed,
    "rerank": vectors.rerank,
}
ABILITIES: Final = ("chat", "completion", "tools", "thinking", "vision", "tokenize", "embeddings", "rerank")


class HttpBackend(Backend):
    def __init__(self) -> None:
        # It would log a line for each request.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._steps = 0
        threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True).start()

    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        refuse_gpu_required(spec)
        progress("waiting for the external backend", 0)
        self._upstream = upstream = Upstream(spec)
        asyncio.run_coroutine_threadsafe(upstream.open(), self._loop).result()
        return pb.Loaded(
            abilities=ABILITIES,
            context_size=upstream.context_size,
            parallel=upstream.parallel,
            placement=PLACEMENT,
            warnings=upstream.warnings,
        )

    def submit(self, call: Call) -> None:
        self._loop.call_soon_threadsafe(self._start, call)

    def status(self) -> pb.Status:
        # Each request has deadlines of its own, so the watchdog needs to know only that the loop turns.
        self._loop.call_soon_threadsafe(self._beat)
        return pb.Status(steps=self._steps, busy=bool(self._tasks))

    def close(self) -> None:
        if self._upstream.program:
            self._upstream.program.stop()

    def _beat(self) -> None:
        self._steps += 1

    def _start(self, call: Call) -> None:
        proxy_call = ProxyCall(self._upstream, call)
        self._tasks.add(task := self._loop.create_task(self._serve(proxy_call)))
        task.add_done_callback(self._tasks.discard)

        def on_change() -> None:
            proxy_call.changed.set()
            # A second cancel would interrupt the closing of the connection.
            if call.cancelled and not task.cancelling():
                task.cancel()

        call.on_change = lambda: self._loop.call_soon_threadsafe(on_change)
        on_change()

    async def _serve(self, proxy_call: ProxyCall) -> None:
        call = proxy_call.call
        call.phase = "running"
        try:
            finished = await JOBS[call.request.WhichOneof("job") or ""](proxy_call)
            proxy_call.accept(finished.prompt_tokens)
            finished.ignored.extend(proxy_call.ignored)
            call.send(pb.Event(finished=finished))
        except WorkerError as error:
            await self._upstream.check_program(error)
            call.fail(error)
        except Exception as error:
            call.fail(error)
