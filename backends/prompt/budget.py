"""The time and size that preparing one request may take, and one rendering of a template within that.

Time is the thread's CPU time, so that a busy machine does not fail a good request.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Final

from backends.call import Call
from backends.prompt.refusals import invalid

PREPARE_TIMEOUT_S: Final = 1.5
# A prompt that fills a long context needs longer.
TIMEOUT_S_PER_TOKEN: Final = 2e-5
RENDER_TIMEOUT_S: Final = 5.0
MAX_RENDERED_CHARS: Final = 32 << 20
# A request may need dozens of trial renderings, each of a few short messages.
TRIAL_TIMEOUT_S: Final = 0.5
MAX_TRIAL_CHARS: Final = 1 << 20

_BUDGET: Final[ContextVar["Budget | None"]] = ContextVar("budget", default=None)


class OverBudget(Exception):
    pass


class _Abandoned(BaseException):
    """The call has ended. Like CancelledError, it passes the code that retries after an error."""


class Budget:
    def __init__(self, call: Call, context_size: int) -> None:
        self.call = call
        self.limit_s = PREPARE_TIMEOUT_S + TIMEOUT_S_PER_TOKEN * context_size
        self.deadline = time.thread_time() + self.limit_s

    def refuse(self) -> None:
        request, param = self.call.request, "input"
        if request.HasField("generate") or request.tokenize.HasField("chat"):
            param = "prompt" if request.generate.HasField("completion") else "messages"
        cause = (
            f"Rendering and tokenizing this request, and writing any grammar, takes over {self.limit_s:.1f} s"
        )
        self.call.fail(invalid(cause, "Send less text, or fewer or simpler schemas", param=param))


@contextmanager
def preparing(call: Call, context_size: int) -> Iterator[None]:
    """Run the block within a budget. If it raises or runs out, the call fails and the block just ends."""
    token = _BUDGET.set(Budget(call, context_size))
    try:
        yield
    except _Abandoned:
        pass
    except Exception as error:
        call.fail(error)
    finally:
        _BUDGET.reset(token)


def check_cancelled() -> None:
    """Leave `preparing` if the client has gone, and otherwise tell the watchdog that the work advances."""
    if budget := _BUDGET.get():
        budget.call.beats += 1
        if budget.call.cancelled:
            raise _Abandoned


def check_time() -> None:
    """Every loop whose length a request decides calls this. Outside `preparing` it does nothing."""
    check_cancelled()
    if (budget := _BUDGET.get()) and time.thread_time() > budget.deadline:
        budget.refuse()
        raise _Abandoned


def renew() -> None:
    """Start the time again, for a part of the work that is bounded by itself."""
    check_cancelled()
    if budget := _BUDGET.get():
        budget.deadline = time.thread_time() + budget.limit_s


def check_size(size: int) -> None:
    if size > MAX_RENDERED_CHARS:
        raise OverBudget(f"it builds more than {MAX_RENDERED_CHARS} characters")


class Clock:
    """Times one rendering. A template that runs for the request's whole budget is itself at fault."""

    def __init__(self, timeout_s: float = math.inf) -> None:
        check_time()
        budget = _BUDGET.get()
        self._timeout_s = min(timeout_s, RENDER_TIMEOUT_S, budget.limit_s if budget else math.inf)
        self._deadline = time.thread_time() + self._timeout_s
        self._ticks = 0

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 16 == 0:
            check_cancelled()
            if time.thread_time() > self._deadline:
                raise OverBudget(f"it runs for more than {self._timeout_s:.2g} s")
