"""The states of a worker, and the changes that are allowed between them."""

from collections.abc import Mapping
from typing import Final, Literal

State = Literal["loading", "ready", "stopping", "gone"]
# stop: the fleet asks it to end. fail: it crashed, stalled or lost its connection. exit: its process is gone.
Event = Literal["loaded", "stop", "fail", "exit"]

TRANSITIONS: Final[Mapping[tuple[State, Event], State]] = {
    ("loading", "loaded"): "ready",
    ("loading", "stop"): "stopping",
    # Requests go on waiting for a failed load until its exit gives them the diagnosis.
    ("loading", "fail"): "loading",
    ("loading", "exit"): "gone",
    ("ready", "stop"): "stopping",
    ("ready", "fail"): "stopping",
    # This happens only if the supervising task itself fails.
    ("ready", "exit"): "gone",
    ("stopping", "stop"): "stopping",
    ("stopping", "fail"): "stopping",
    ("stopping", "exit"): "gone",
    # A shutdown or a broken call may come after the worker's end.
    ("gone", "stop"): "gone",
    ("gone", "fail"): "gone",
}


def next_state(state: State, event: Event) -> State:
    if (state, event) not in TRANSITIONS:
        raise RuntimeError(f"a worker in state {state!r} cannot handle {event!r}")
    return TRANSITIONS[state, event]
