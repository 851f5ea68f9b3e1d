"""Makes a worker that meets a fatal signal write its Python and native stacks before it dies."""

import ctypes
import faulthandler
import os
import signal

from backends.markers import NATIVE_STACK

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
MAX_FRAMES = 64

_libc = ctypes.CDLL(None)
_frames = (ctypes.c_void_p * MAX_FRAMES)()
_HEADING = f"\n{NATIVE_STACK}\n".encode()


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _write_native_stack(number: int) -> None:
    """Runs on the faulting thread. It can block on a lock, so the gateway kills a worker that lingers."""
    try:
        os.write(2, _HEADING)
        _libc.backtrace_symbols_fd(_frames, _libc.backtrace(_frames, MAX_FRAMES), 2)
    finally:
        _libc.signal(number, None)
        os.kill(os.getpid(), number)


def install() -> None:
    if hasattr(_libc, "backtrace"):
        # The first call loads the unwinder, which is not safe inside a handler.
        _libc.backtrace(_frames, 1)
        for number in FATAL_SIGNALS:
            _libc.signal(number, _write_native_stack)
    # This writes the Python stacks, and then passes the signal on to the handler above.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
