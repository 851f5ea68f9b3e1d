"""A server that lives only as long as the command that needs it."""

import dataclasses
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from gateway import logs
from gateway.cli.client import Client
from gateway.cli.options import faulty_settings, flag_given
from gateway.cli.output import warn
from gateway.errors import save_failed
from gateway.health import is_up
from gateway.settings import Settings

STOP_TIMEOUT_S = 30


def needs_private_server(settings: Settings) -> bool:
    """Whether the command must start a server, because none runs and none was named, or a folder was."""
    return flag_given("MODELS_PATH") or not (flag_given("ADDRESS") or is_up(settings.address))


def private_server(settings: Settings) -> AbstractContextManager[Client]:
    """A temporary server that only this command has a key to."""
    # The prompt cache is kept per API key, and this key is never used again.
    return temporary_server(
        dataclasses.replace(
            settings, api_keys=(secrets.token_hex(16),), admin_keys=(), prompt_cache_disk_bytes=0
        )
    )


@contextmanager
def temporary_server(settings: Settings, log_path: Path | None = None) -> Iterator[Client]:
    """A server on a free loopback port. With `log_path`, it writes there and never to the terminal."""
    for error in faulty_settings():
        warn(f"a setting is ignored: {error.cause}")
    if log_path:
        try:
            log_path.parent.mkdir(parents=True, exist_ok=True)
            log_path.write_bytes(b"")
        except OSError as error:
            raise save_failed(error, "log", log_path.parent, "Set STATE_PATH to another folder") from None
    # Bound here, so the client can connect at once and wait in the backlog.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = dataclasses.replace(
            settings,
            address=listener.getsockname(),
            tls_cert=None,
            tls_key=None,
            preload_models=(),
            preload_models_config=None,
            models=(),
            load_to_memory=(),
        )
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(own, listener, log_path))
        process.start()
    try:
        yield Client(own)
    finally:
        process.terminate()
        process.join(STOP_TIMEOUT_S)
        process.kill()


def _serve(settings: Settings, listener: socket.socket, log_path: Path | None) -> None:
    # Ctrl-C in the terminal stops a reply, not the server.
    os.setsid()
    if log_path:
        with log_path.open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        logs.configure(settings)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from gateway import server

    server.serve_on(listener, settings)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
