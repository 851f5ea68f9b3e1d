from hypothesis import given
from hypothesis import strategies as st

from backends.llama.encoder.packing import pack

queues = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=12), min_size=1, max_size=6)


def test_a_small_request_shares_the_step_of_a_large_one():
    assert pack([[10] * 100, [10], [10, 10]], tokens=60, sequences=64) == [3, 1, 2]


def test_an_input_longer_than_a_step_goes_alone():
    assert pack([[100, 1], [1]], tokens=60, sequences=64) == [1, 0]
    assert pack([[1], [100, 1]], tokens=60, sequences=64) == [1, 0]


@given(queues, st.integers(1, 64), st.integers(1, 8))
def test_a_step_is_full_and_within_its_bounds(queues, tokens, sequences):
    counts = pack(queues, tokens, sequences)
    taken = [length for queue, count in zip(queues, counts, strict=True) for length in queue[:count]]
    assert counts[0] >= 1
    assert len(taken) == sum(counts) <= sequences
    assert sum(taken) <= tokens or len(taken) == 1
    next_ones = [queue[count] for queue, count in zip(queues, counts, strict=True) if count < len(queue)]
    assert len(taken) == sequences or all(sum(taken) + length > tokens for length in next_ones)
