"""A server that lives only as long as the command that needs it."""

import dataclasses
import multiprocessing
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.cli.client import Client
from gateway.settings import Settings

STOP_TIMEOUT_S = 30


@contextmanager
def private_server(settings: Settings) -> Iterator[Client]:
    # Bound here, so the client can connect at once and wait in the backlog.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        private = dataclasses.replace(
            settings,
            address=listener.getsockname(),
            api_keys=(secrets.token_hex(16),),
            admin_keys=(),
            preload_models=(),
            preload_models_config=None,
            models=(),
            load_to_memory=(),
            # The prompt cache is kept per API key, and this key is never used again.
            prompt_cache_disk_bytes=0,
        )
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(private, listener))
        process.start()
    try:
        yield Client(private)
    finally:
        process.terminate()
        process.join(STOP_TIMEOUT_S)
        process.kill()


def _serve(settings: Settings, listener: socket.socket) -> None:
    # Ctrl-C in the terminal stops a reply, not the server.
    os.setsid()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from gateway import server

    server.serve_on(listener, settings)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
