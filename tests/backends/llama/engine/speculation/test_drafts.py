from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from backends.llama.engine.speculation.ngram import HitRates, NgramLookup
from backends.llama.engine.speculation.sizing import draft_lengths
from backends.llama.tokens import pack

CPU_MS = {1: 8, 2: 19, 3: 24, 4: 27, 5: 30, 6: 31, 7: 32, 8: 31}


def on_cpu(streams):
    return lambda drafted: CPU_MS.get(streams + drafted, 19 + 1.65 * (streams + drafted))


def chances(rate, count=31):
    return [rate**index for index in range(1, count + 1)]


def test_the_guess_follows_the_longest_match_not_the_latest():
    assert NgramLookup(pack([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]), HitRates()).propose(2) == [4, 5]


def test_a_loop_is_guessed_to_go_on():
    assert NgramLookup(pack([5, 1, 2, 1, 2]), HitRates()).propose(5) == [1, 2, 1, 2, 1]


def test_new_text_offers_nothing():
    assert NgramLookup(pack([1, 2, 3]), HitRates()).probabilities(8, 0.1) == []


def test_a_guess_stops_at_a_picture():
    assert NgramLookup(pack([1, 2, -5, -6, 1]), HitRates()).propose(4) == [2]


@given(st.lists(st.integers(0, 3), min_size=1), st.lists(st.integers(0, 3)))
def test_a_guess_is_always_what_once_followed_the_last_token(prompt, reply):
    lookup, tokens = NgramLookup(pack(prompt), HitRates()), list(prompt)
    for token in reply:
        lookup.push(token, learn=True)
        tokens.append(token)
        offer = lookup.probabilities(4, 0)
        assert bool(offer) == (token in tokens[:-1])
        assert offer == sorted(offer, reverse=True)
        if offer:
            assert (token, *lookup.propose(1)) in pairwise(tokens)


def test_misses_lower_the_offer():
    fresh, misled = (NgramLookup(pack([1, 2, 3, 4, 5, 6, 7, 8]), HitRates()) for _ in range(2))
    for wrong in range(100, 120):
        for token in (1, 2, 3, 4, 5, 6, wrong):
            misled.push(token, learn=True)
    for token in (1, 2, 3, 4, 5, 6):
        fresh.push(token, learn=True)
        misled.push(token, learn=True)
    assert misled.probabilities(1, 0) < fresh.probabilities(1, 0)


def test_a_short_draft_is_refused_where_small_batches_are_dear():
    assert draft_lengths([[1.0]], 100, on_cpu(1))[0] == [0]
    assert draft_lengths([[1.0]], 100, lambda _: 8)[0] == [1]


def test_a_likely_draft_is_long_and_a_doubtful_one_is_none():
    assert draft_lengths([chances(0.97)], 100, on_cpu(1))[0] >= [15]
    assert draft_lengths([chances(0.6)], 100, on_cpu(1))[0] == [0]


def test_a_busy_batch_drafts_nothing():
    assert draft_lengths([chances(0.8)] * 32, 100, on_cpu(32))[0] == [0] * 32


def test_drafts_keep_to_the_room():
    assert sum(draft_lengths([chances(0.99)] * 2, 9, lambda _: 8)[0]) == 9
