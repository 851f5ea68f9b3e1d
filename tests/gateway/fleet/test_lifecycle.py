from typing import get_args

import pytest

from gateway.fleet.lifecycle import TRANSITIONS, State, next_state

STATES = get_args(State)


def test_a_worker_never_goes_back_to_an_earlier_state():
    assert all(STATES.index(after) >= STATES.index(before) for (before, _), after in TRANSITIONS.items())


@pytest.mark.parametrize("state", STATES)
def test_a_stop_is_allowed_in_every_state_and_ends_the_service(state):
    assert next_state(state, "stop") in ("stopping", "gone")


@pytest.mark.parametrize(("state", "event"), [("stopping", "loaded"), ("ready", "loaded"), ("gone", "exit")])
def test_a_change_outside_the_table_is_an_error(state, event):
    with pytest.raises(RuntimeError, match=f"{state}.*{event}"):
        next_state(state, event)
