from gateway.fleet.restarts import Backoff

COOLDOWN_S = 60


def waits(count, loading=False, gap_s=1):
    """How long the next start must wait after each of so many failures."""
    backoff, found = Backoff(), []
    for index in range(count):
        now = 1000 + index * gap_s
        backoff = backoff.after_failure(now, loading, COOLDOWN_S)
        found.append(backoff.next_start_at(COOLDOWN_S) - now)
    return found


def test_restarts_back_off_and_then_stop():
    assert waits(6) == [0, 0.25, 0.75, 1.75, COOLDOWN_S, COOLDOWN_S]


def test_failed_loads_get_fewer_tries():
    assert waits(3, loading=True) == [0, 0.25, COOLDOWN_S]


def test_a_failed_try_after_the_cool_down_starts_another():
    assert waits(6, gap_s=COOLDOWN_S + 1)[-1] == COOLDOWN_S


def test_failures_far_apart_are_no_loop():
    assert waits(9, gap_s=3600) == [0] * 9
