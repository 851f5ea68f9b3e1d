"""Ray's blocking calls wait a minute or more for a lost head, and cannot be interrupted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_in_daemon_thread(call: Callable[[], T]) -> Future[T]:
    """Run a blocking call off the event loop. A pool's thread would delay the gateway's exit."""
    future: Future[T] = Future()
    # A running future cannot be cancelled by a waiter that gives up.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ray", daemon=True).start()
    return future
