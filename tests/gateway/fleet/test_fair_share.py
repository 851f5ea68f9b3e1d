from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gateway.fleet.fair_share import FairShare


def serve(share, waiting, costs):
    share.charge(key := share.choose(waiting), costs[key])
    return key


@given(st.dictionaries(st.sampled_from("abcd"), st.integers(0, 500), min_size=2))
def test_busy_keys_get_the_same_tokens_to_within_one_request(costs):
    share, served = FairShare(), Counter()
    for _ in range(200):
        key = serve(share, list(costs), costs)
        served[key] += costs[key] + 1
    assert max(served[key] for key in costs) - min(served[key] for key in costs) <= max(costs.values()) + 1


def test_a_key_that_was_idle_goes_next_however_much_it_used():
    share, costs = FairShare(), {"flood": 10, "other": 5000}
    for _ in range(3):
        assert serve(share, ["flood"], costs) == "flood"
        assert serve(share, ["flood", "other"], costs) == "other"
        share.forget("other")


def test_keys_that_come_and_go_do_not_starve_a_busy_one():
    share, costs, turns = FairShare(), dict.fromkeys("abcd", 10), ""
    for _ in range(12):
        turns += (key := serve(share, list("abcd"), costs))
        if key != "a":
            share.forget(key)
    assert turns == "abcd" * 3


def test_a_key_saves_up_nothing_while_it_has_no_request_waiting():
    share, costs = FairShare(), {"early": 10, "late": 10}
    serve(share, ["late"], costs)
    for _ in range(100):
        serve(share, ["early"], costs)
    assert Counter(serve(share, ["early", "late"], costs) for _ in range(10))["late"] <= 6
