"""The process that every backend runs in: socket, fault handler, and exit with the parent."""

import argparse
import asyncio
import faulthandler
import importlib
import logging
import os
import runpy
import signal
import sys
import threading
from collections.abc import AsyncIterator
from functools import partial

import grpc
import uvloop

from backends.base import Backend
from backends.call import Call, describe
from backends.protocol import worker_pb2 as pb
from backends.protocol import worker_pb2_grpc as rpc

# gRPC's default of 4 MiB is smaller than a picture or a recording.
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def create_backend(entry: str) -> Backend:
    """Instantiate `package.module:Class` or `/path/file.py:Class`."""
    where, _, name = entry.rpartition(":")
    names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    backend: Backend = names[name]()
    return backend


class Service:
    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._calls: set[Call] = set()
        self.backend: Backend | None = None

    async def Load(self, spec: pb.ModelSpec, _context: object) -> AsyncIterator[pb.LoadEvent]:
        events: asyncio.Queue[pb.LoadEvent] = asyncio.Queue()
        post = partial(asyncio.get_running_loop().call_soon_threadsafe, events.put_nowait)

        def progress(phase: str, fraction: float) -> None:
            post(pb.LoadEvent(progress=pb.Progress(phase=phase, fraction=fraction)))

        def load() -> None:
            try:
                progress("importing", 0)
                backend = create_backend(self._entry)
                loaded = backend.load(spec, progress)
                self.backend = backend
                post(pb.LoadEvent(loaded=loaded))
            except Exception as error:
                post(pb.LoadEvent(error=describe(error)))

        threading.Thread(target=load, name="load", daemon=True).start()
        while (event := await events.get()).HasField("progress"):
            yield event
        yield event

    async def GetStatus(self, _request: pb.StatusRequest, _context: object) -> pb.Status:
        status = self.backend.status() if self.backend else pb.Status()
        for call in self._calls:
            status.requests.add(id=call.request.id, phase=call.phase, completion_tokens=call.completion_tokens)
        return status

    async def Run(self, request: pb.Request, _context: object) -> AsyncIterator[pb.Event]:
        if self.backend is None:
            raise RuntimeError("Run was called before Load")
        ready = asyncio.Event()
        call = Call(request, partial(asyncio.get_running_loop().call_soon_threadsafe, ready.set))
        self._calls.add(call)
        try:
            self.backend.submit(call)
            while True:
                await ready.wait()
                ready.clear()
                for event in call.take():
                    yield event
                    if event.WhichOneof("kind") in ("finished", "error"):
                        return
        finally:
            self._calls.discard(call)
            call.cancel()


def die_with_parent() -> None:
    """The parent holds our standard input open, so its end is the parent's end."""
    while os.read(0, 4096):
        pass
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


async def serve(entry: str, address: str) -> None:
    service = Service(entry)
    server = grpc.aio.server(options=CHANNEL_OPTIONS)
    rpc.add_WorkerServicer_to_server(service, server)  # type: ignore[arg-type]
    server.add_insecure_port(address)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await server.start()
    await stop.wait()
    await server.stop(grace=None)
    if service.backend:
        service.backend.close()
    # Unwinding native libraries under live threads can crash or hang.
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True, help="module:Class or /path/file.py:Class")
    parser.add_argument("--listen", required=True, help="a gRPC address, such as unix:/path")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, stream=sys.stderr, format="%(message)s")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=die_with_parent, name="parent-watch", daemon=True).start()
    uvloop.run(serve(arguments.backend, arguments.listen))


if __name__ == "__main__":
    main()
