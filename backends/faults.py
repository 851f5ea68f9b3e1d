"""Makes a process write its Python and native stacks: before it dies of a signal, and when it is asked.

`python -m backends.faults MODULE ARGUMENTS` runs a module so, from before its first import.
"""

import ctypes
import faulthandler
import os
import runpy
import signal
import sys
import threading
import time

from backends import signal_origin
from backends.markers import NATIVE_STACK, PYTHON_STACKS_AGAIN
from backends.signal_origin import FATAL_SIGNALS, MAX_FRAMES

# Time for faulthandler to finish on another thread.
FIRST_DUMP_S = 0.1
# faulthandler gives the main thread some 16 KiB of the heap to handle signals on. Ours need more.
SIGNAL_STACK_BYTES = 1 << 18

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "gnu_get_libc_version")
_frames = (ctypes.c_void_p * MAX_FRAMES)()
_writing = threading.RLock()
# Python's own handlers wait for the main thread to run. These run at once, on the signalled thread.
_native_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_native_handler_with_info = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t)


def _write_native_stack() -> None:
    """Python in a handler can block on a lock, so the gateway kills a worker that lingers."""
    with _writing:
        os.write(2, f"\n{NATIVE_STACK}{threading.current_thread().name}:\n".encode())
        _libc.backtrace_symbols_fd(_frames, _libc.backtrace(_frames, MAX_FRAMES), 2)


def _write_python_stacks_again() -> None:
    """faulthandler's own dump needs no lock, so it can lose its way in the frames of a running thread."""
    with _writing:
        os.write(2, f"\n{PYTHON_STACKS_AGAIN}\n".encode())
        faulthandler.dump_traceback(2)


@_native_handler_with_info  # type: ignore[untyped-decorator]
def _on_fatal_signal(number: int, info: int) -> None:
    # All threads of a kernel fault at once. Python that runs here can crash another's dump, which takes
    # no lock, so they wait. Then the first keeps the lock, so that there is one whole account.
    time.sleep(FIRST_DUMP_S)
    _writing.acquire()
    try:
        _write_native_stack()
        if _is_glibc:
            os.write(2, "\n".join(["", *signal_origin.describe(info), ""]).encode(errors="replace"))
        _write_python_stacks_again()
    finally:
        _libc.signal(number, None)
        os.kill(os.getpid(), number)


@_native_handler  # type: ignore[untyped-decorator]
def _on_stacks_wanted(_number: int) -> None:
    """A thread can unwind only itself. This needs no debugger, which a container would not let attach."""
    _write_python_stacks_again()
    for thread in threading.enumerate():
        if thread.ident:
            signal.pthread_kill(thread.ident, signal.SIGUSR2)


@_native_handler  # type: ignore[untyped-decorator]
def _on_own_stack_wanted(_number: int) -> None:
    _write_native_stack()


def _keep_signal_info() -> None:
    if _is_glibc:
        for number in FATAL_SIGNALS:
            signal_origin.keep_info(number)


def _enlarge_signal_stack() -> None:
    """It is never freed, as a signal can come while Python shuts down."""
    allocate = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", _libc))
    # glibc's stack_t: the address, the flags and the size.
    _libc.sigaltstack((ctypes.c_size_t * 3)(allocate(SIGNAL_STACK_BYTES), 0, SIGNAL_STACK_BYTES), None)


def install() -> None:
    """From now on SIGUSR1 asks for every thread's stacks."""
    can_unwind = hasattr(_libc, "backtrace")
    if can_unwind:
        # The first call loads the unwinder, which is not safe inside a handler.
        _libc.backtrace(_frames, 1)
        for number in FATAL_SIGNALS:
            _libc.signal(number, _on_fatal_signal)
        _keep_signal_info()
        _libc.signal(signal.SIGUSR1, _on_stacks_wanted)
        _libc.signal(signal.SIGUSR2, _on_own_stack_wanted)
    # These write the Python stacks, and then pass the signal on to the handlers above.
    if sys.version_info >= (3, 14):
        # Its own native stack would repeat ours, and push the cause out of the report's log.
        faulthandler.enable(c_stack=False)
    else:
        faulthandler.enable()
    _keep_signal_info()
    faulthandler.register(signal.SIGUSR1, chain=can_unwind)
    if _is_glibc:
        _enlarge_signal_stack()


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
