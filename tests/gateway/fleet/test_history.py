import random

import pytest

from gateway.fleet.history import KEPT_S, POINTS, History
from tests.support.fake_fleet import FakeClock


def record(first_token_ms, prompt=100, cached=0, job="generate"):
    return {"job": job, "first_token_ms": first_token_ms, "prompt_tokens": prompt, "cached_tokens": cached}


def test_an_idle_hour_has_no_figures():
    described = History().describe()
    idle = {"requests": 0, "tokens_per_s": None, "first_token_ms": None, "cached_share": None, "queued": 0}
    assert described["overall"] == idle
    assert described["step_s"] * len(described["points"]) == KEPT_S
    assert all(point == idle | {"at": point["at"]} for point in described["points"])


def test_only_generations_that_began_count_for_the_first_token_and_the_cache():
    history = History()
    for each in (record(100, 100, 0), record(300, 300, 200), record(None, 900), record(9, job="embed")):
        history.add_request(each)
    overall = history.describe()["overall"]
    assert (overall["requests"], overall["first_token_ms"], overall["cached_share"]) == (4, 200, 0.5)


@pytest.mark.parametrize("seed", range(10))
def test_the_speed_counts_shared_time_once_and_idle_time_never(seed):
    chance, history, busy = random.Random(seed), History(), set()
    for end in sorted(chance.choices(range(20, 300), k=30)):
        start = end - chance.randint(1, 20)
        history.add_decode(7, start, end)
        busy.update(range(start, end))
    assert history.describe()["overall"]["tokens_per_s"] == pytest.approx(7 * 30 / len(busy), abs=0.001)


def test_figures_move_back_in_time_and_then_leave():
    clock = FakeClock()
    history = History(clock.now)
    for length in (2, 5, 1):
        history.note_queue(length)
    clock.advance(600)
    assert [point["queued"] for point in history.describe()["points"]] == [0] * 49 + [5] + [0] * 10
    short = history.describe(300)
    assert (short["step_s"], len(short["points"]), short["overall"]["queued"]) == (5, POINTS, 0)
    for _ in range(2 * KEPT_S):
        clock.advance(1)
        history.note_queue(1)
    assert [point["queued"] for point in history.describe(10**9)["points"]] == [1] * POINTS
    assert len(history._buckets) < 750
