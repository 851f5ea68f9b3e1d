"""Says, inside the handler of a fatal signal, who sent it or which function faulted. It needs glibc."""

import ctypes
import functools
import os
import signal
from collections.abc import Iterator
from typing import Any

from backends import instructions, symbols
from backends.markers import CPU_LACKS, FAULTING_FRAME, SIGNAL_SENDER

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
MAX_FRAMES = 64
NAMED_FRAMES = 16
MAX_NAME = 160
_SA_SIGINFO, _END_OF_STACK = 4, 5

_libc = ctypes.CDLL(None)
_visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Info(ctypes.Structure):
    """The start of siginfo_t. The kernel's own signals have a code above 0, and no sender."""

    _fields_ = [(name, ctypes.c_int) for name in ("number", "errno", "code", "padding", "sender")]


@functools.cache
def _unwinder() -> ctypes.CDLL:
    library = ctypes.CDLL("libgcc_s.so.1")
    library._Unwind_GetIPInfo.restype = library._Unwind_GetCFA.restype = ctypes.c_size_t
    return library


def keep_info(number: int) -> None:
    """Have the kernel put a siginfo_t on the stack for this signal's present handler."""
    # Loading it is not safe inside a handler.
    _unwinder()
    action = _Action()
    _libc.sigaction(number, None, ctypes.byref(action))
    action.flags |= _SA_SIGINFO
    _libc.sigaction(number, ctypes.byref(action), None)


def describe(own_info: int) -> Iterator[str]:
    """Lines for the log. `own_info` is the address of the calling handler's siginfo_t."""
    info, addresses = _first_delivery(own_info)
    is_abort = info.number == signal.SIGABRT and info.sender == os.getpid()
    if info.code <= 0 and not is_abort:
        yield f"{SIGNAL_SENDER}{'itself' if info.sender == os.getpid() else f'process {info.sender}'}"
        return
    for depth, address in enumerate(addresses[:NAMED_FRAMES]):
        library = symbols.library_at(address)
        # A caller's address is that of the instruction after its call.
        function = library.function_at(address - bool(depth))[:MAX_NAME]
        yield f"{FAULTING_FRAME}{library.name}+{address - library.base:#x} {function}"
    if info.number == signal.SIGILL:
        features = _features(symbols.library_at(addresses[0]))
        if lacking := instructions.lacking(features, instructions.cpu_flags()):
            yield f"{CPU_LACKS}{' '.join(lacking)}"


def _first_delivery(own_info: int) -> tuple[_Info, list[int]]:
    """The signal as it first came, and the stack that it interrupted.

    faulthandler has to run first, as it needs no lock, and it passes a signal on by raising it anew.
    The first siginfo_t is still on the stack, at the same place in its signal frame as ours is.
    """
    addresses: list[int] = []
    stack_pointers: list[int] = []
    interrupted: list[int] = []

    def visit(context: int, _data: Any) -> int:
        frame, is_interrupted = ctypes.c_void_p(context), ctypes.c_int()
        address = _unwinder()._Unwind_GetIPInfo(frame, ctypes.byref(is_interrupted))
        if is_interrupted:
            interrupted.append(len(addresses))
        elif not address:
            return _END_OF_STACK
        addresses.append(address)
        stack_pointers.append(_unwinder()._Unwind_GetCFA(frame))
        return _END_OF_STACK if len(addresses) == MAX_FRAMES else 0

    _unwinder()._Unwind_Backtrace(_visitor(visit), None)
    offset = own_info - stack_pointers[interrupted[0] - 1]
    deliveries = [(_Info.from_address(stack_pointers[at - 1] + offset), addresses[at:]) for at in interrupted]
    # faulthandler can itself fault, so the first signal need not be the one that we handle.
    return [(info, stack) for info, stack in deliveries if info.number in FATAL_SIGNALS][-1]


def _features(library: symbols.Library) -> Iterator[str]:
    """What a copy of ggml was compiled for. These functions return constants, even in mid-load."""
    starts = {name: addresses.start for name, addresses in library.functions}
    for feature in instructions.CPU_FLAGS:
        start = starts.get(f"ggml_cpu_has_{feature.lower()}")
        if start and ctypes.CFUNCTYPE(ctypes.c_int)(start)():
            yield feature
