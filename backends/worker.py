"""The process that every backend runs in: socket, fault handler, and exit with the parent."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
import threading

import grpc
import uvloop

from backends import faults
from backends.markers import CHANNEL_OPTIONS, LISTENING, SECRET_VARIABLE
from backends.protocol import worker_pb2_grpc as rpc
from backends.service import RequireSecret, Service

# With no time to close its connection, gRPC has the gateway log an error.
FAREWELL_S = 0.2

log = logging.getLogger(__name__)


def die_with_parent() -> None:
    """The parent holds our standard input open, so its end is the parent's end."""
    while os.read(0, 4096):
        pass
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


async def serve(entry: str, address: str, secret: str) -> None:
    service = Service(entry)
    server = grpc.aio.server(options=CHANNEL_OPTIONS, interceptors=[RequireSecret(secret)] if secret else [])
    rpc.add_WorkerServicer_to_server(service, server)  # type: ignore[arg-type]
    port = server.add_insecure_port(address)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await server.start()
    bound = address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"
    print(f"\n{LISTENING}{bound}", flush=True)
    await stop.wait()
    service.is_stopping = True
    try:
        await server.stop(FAREWELL_S)
        if service.backend:
            service.backend.close()
    except Exception:
        log.exception("The backend failed to close")
    # Unwinding native libraries under live threads can crash or hang, so the signal ends the process.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True, help="module:Class or /path/file.py:Class")
    parser.add_argument("--listen", required=True, help="unix:/path, or host:port with a secret")
    arguments = parser.parse_args()
    secret = os.environ.pop(SECRET_VARIABLE, "")
    if not secret and not arguments.listen.startswith("unix:"):
        parser.error(f"a worker on TCP needs a secret in {SECRET_VARIABLE}")
    logging.basicConfig(level=logging.INFO, stream=sys.stderr, format="%(message)s")
    faults.install()
    # Imports make many objects and little garbage; collecting as often as usual only slows the start.
    gc.set_threshold(50_000)
    threading.Thread(target=die_with_parent, name="parent-watch", daemon=True).start()
    uvloop.run(serve(arguments.backend, arguments.listen, secret))


if __name__ == "__main__":
    main()
