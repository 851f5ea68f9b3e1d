"""Runs each request on a thread of its own; the external server decides how many go at once."""

import threading
import time
from collections.abc import Callable
from typing import Final

import grpc

from backends.base import Backend, Progress
from backends.call import Call
from backends.errors import WorkerError
from backends.external import files, text, vectors
from backends.external.link import PLACEMENT, Link, is_unimplemented, refuse_gpu_required
from backends.external.proxy_call import ProxyCall
from backends.protocol import worker_pb2 as pb

# By the field of `Request.job`: what serves it, and the abilities that it stands for.
JOBS: Final[dict[str, tuple[Callable[[ProxyCall], pb.Finished], tuple[str, ...]]]] = {
    "generate": (text.generate, ("chat", "completion", "tools", "vision")),
    "tokenize": (text.tokenize, ("tokenize",)),
    "embed": (vectors.embed, ("embeddings",)),
    "rerank": (vectors.rerank, ("rerank",)),
    "transcribe": (files.transcribe, ("transcription",)),
    "speak": (files.speak, ("speech",)),
    "draw": (files.draw, ("image",)),
}


class ExternalBackend(Backend):
    def __init__(self) -> None:
        self._proxy_calls: set[ProxyCall] = set()
        self._steps = 0
        # The service has no way to list a server's jobs, so they are learnt by use.
        self._offered: dict[str, bool] = {}

    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        refuse_gpu_required(spec)
        self._link = Link(spec)
        self._link.open(progress)
        return pb.Loaded(
            abilities=[ability for _, abilities in JOBS.values() for ability in abilities],
            parallel=spec.parallel,
            placement=PLACEMENT,
        )

    def submit(self, call: Call) -> None:
        proxy_call = ProxyCall(self._link, call, self._beat)
        self._proxy_calls.add(proxy_call)
        threading.Thread(target=self._serve, args=(proxy_call,), name="proxy-call", daemon=True).start()

    def status(self) -> pb.Status:
        return pb.Status(
            steps=self._steps, busy=any(proxy_call.waits_for_server for proxy_call in list(self._proxy_calls))
        )

    def close(self) -> None:
        if self._link.program:
            self._link.program.stop()

    def _beat(self) -> None:
        self._steps += 1

    def _serve(self, proxy_call: ProxyCall) -> None:
        call, started = proxy_call.call, time.monotonic()
        call.phase, job = "running", call.request.WhichOneof("job") or ""
        try:
            self._link.revive()
            finished = JOBS[job][0](proxy_call)
            self._offered[job] = True
            finished.decode_ms = finished.decode_ms or (time.monotonic() - started) * 1000
            proxy_call.send(pb.Event(finished=finished))
        except Exception as error:
            if not call.cancelled:
                call.fail(self._explain(job, error) if isinstance(error, grpc.RpcError) else error)
        finally:
            self._beat()
            self._proxy_calls.discard(proxy_call)

    def _explain(self, job: str, error: grpc.RpcError) -> WorkerError:
        if not is_unimplemented(error):
            return self._link.explain(error)
        self._offered[job] = False
        groups = {"it has done": True, "not tried yet": None}
        known = [
            f"{label}: {', '.join(names)}"
            for label, state in groups.items()
            if (names := [words[0] for name, (_, words) in JOBS.items() if self._offered.get(name) is state])
        ]
        ability = JOBS[job][1][0]
        cause = "; ".join(
            [f"The external backend of {self._link.spec.name!r} does not offer {ability}", *known]
        )
        return WorkerError("unsupported_operation", cause, f"Name a model that supports {ability}", "model")
