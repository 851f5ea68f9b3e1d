import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.llama.costs import StepCosts
from backends.llama.engine.planner import (
    OLDEST_FIRST_EVERY,
    Budget,
    Demand,
    chunk_size,
    gpu_chunk_size,
    plan_step,
)

ROOMY = Budget(tokens=512, outputs=64, chunk=64)
STREAM = Demand(1, 1, decoding=True)


def prompt(tokens):
    return Demand(tokens, tokens)


streams = st.builds(lambda count: Demand(count, count, decoding=True), st.integers(1, 20))
prompts = st.builds(
    lambda count, prompt_logprobs: Demand(count, count, prompt_logprobs=prompt_logprobs),
    st.integers(1, 3000),
    st.booleans(),
)
demands = st.lists(streams | prompts, min_size=1, max_size=20)
budgets = st.builds(
    lambda tokens, outputs, chunk: Budget(tokens, outputs, min(chunk, tokens)),
    st.integers(1, 600),
    st.integers(20, 80),
    st.integers(1, 600),
)
turns = st.integers(0, 1000)


@given(demands, budgets, turns)
def test_a_plan_keeps_within_its_budget_and_always_moves(demands, budget, turn):
    pairs = list(zip(demands, plan_step(demands, budget, turn), strict=True))
    assert all(0 <= count <= demand.tokens for demand, count in pairs)
    assert 0 < sum(count for _, count in pairs) <= budget.tokens
    assert sum(count if demand.prompt_logprobs else count > 0 for demand, count in pairs) <= budget.outputs


@given(st.lists(streams, max_size=20), st.lists(st.integers(1, 3000), max_size=10), turns)
def test_every_stream_moves_in_every_step(streams, lengths, turn):
    assert all(plan_step([*streams, *map(prompt, lengths)], ROOMY, turn)[: len(streams)])


@given(demands, budgets, turns)
def test_the_oldest_prompt_never_starves(others, budget, turn):
    plans = [plan_step([prompt(5000), *others], budget, turn + step) for step in range(OLDEST_FIRST_EVERY)]
    assert any(plan[0] for plan in plans)


@given(st.integers(1, 12), st.integers(1, 4), st.booleans(), turns)
def test_streams_take_turns_in_a_batch_too_small_for_all(count, tokens, with_prompt, turn):
    demands = [STREAM] * count + [prompt(5000)] * with_prompt
    plans = [plan_step(demands, Budget(tokens, 64, tokens), turn + step) for step in range(2 * count + 2)]
    assert all(map(any, list(zip(*plans, strict=True))[:count]))


@given(st.lists(st.integers(200, 5000), min_size=1, max_size=10), st.integers(1, 64), turns)
def test_a_short_prompt_behind_long_ones_is_read_in_the_next_step(lengths, short, turn):
    assert plan_step([*map(prompt, lengths), prompt(short)], ROOMY, turn)[-1] == short


def test_a_long_prompt_does_not_pad_a_short_ones_step():
    assert plan_step([prompt(2000), prompt(20)], ROOMY, 1) == [0, 20]


def test_short_prompts_that_arrive_together_share_a_step():
    assert plan_step([prompt(25)] * 8, ROOMY, 1) == [25] * 8


def test_a_prompt_that_a_short_request_waits_on_goes_first():
    assert plan_step([prompt(500), Demand(3000, 30)], ROOMY, 1) == [0, 64]


@pytest.mark.parametrize(
    ("token_s", "streams", "ceiling", "size"),
    [
        (0.00001, 0, 512, 512),
        (0.0015, 0, 512, 64),
        (0.05, 0, 512, 64),
        (0.05, 1, 512, 16),
        (0.00001, 0, 7, 7),
    ],
)
def test_chunks_follow_the_speed_of_the_machine(token_s, streams, ceiling, size):
    assert chunk_size(lambda tokens: tokens * token_s, streams, ceiling) == size


def gpu_chunks(fixed_s, tokens_per_s, streams, costs=None, steps=12):
    """The chunks that the engine would choose in turn, as it learns the times of a modelled card."""
    costs, sizes = costs or StepCosts(), []
    # Weights that stay in RAM are sent to the card only for a batch.
    costs.observe(1, 0, min(fixed_s, 0.05))
    for _ in range(steps):
        sizes.append(size := gpu_chunk_size(lambda tokens: costs.seconds(tokens, 0), streams, 512))
        costs.observe(streams + size, 0, fixed_s + (streams + size) / tokens_per_s)
    return sizes


@pytest.mark.parametrize(("fixed_s", "tokens_per_s"), [(0.05, 200), (0.02, 2000), (0.005, 10000), (2, 2000)])
def test_a_gpu_with_no_streams_prefills_full_batches_from_its_first_step(fixed_s, tokens_per_s):
    assert set(gpu_chunks(fixed_s, tokens_per_s, streams=0)) == {512}


def test_a_very_slow_gpu_keeps_its_steps_short_of_the_stall_timeout():
    assert gpu_chunks(0.05, 20, streams=0)[-1] == 128


@pytest.mark.parametrize(
    ("fixed_s", "tokens_per_s", "size"),
    [(0.05, 200, 64), (0.03, 1000, 128), (0.02, 2000, 256), (0.01, 5000, 512)],
)
def test_streams_on_a_gpu_wait_about_a_quarter_second_for_a_chunk(fixed_s, tokens_per_s, size):
    assert gpu_chunks(fixed_s, tokens_per_s, streams=2)[-1] == size


def test_beside_streams_a_full_batch_is_taken_when_a_small_one_is_hardly_quicker():
    gpu_chunks(2, 2000, streams=0, costs=(costs := StepCosts()))
    assert gpu_chunks(2, 2000, streams=1, costs=costs)[-1] == 512


@given(st.floats(1e-6, 10), st.integers(0, 64), st.integers(1, 4096))
def test_a_gpus_chunk_is_at_least_a_tile_and_at_most_the_batch(token_s, streams, ceiling):
    assert min(64, ceiling) <= gpu_chunk_size(lambda tokens: tokens * token_s, streams, ceiling) <= ceiling


def test_costs_are_learned_by_size_and_depth_and_ignore_one_slow_step():
    costs = StepCosts()
    for seconds in (0.008, 0.5, 0.008):
        costs.observe(1, 100, seconds)
    costs.observe(2, 100, 0.019)
    costs.observe(1, 4000, 0.03)
    measured = [costs.seconds(1, 100), costs.seconds(2, 100), costs.seconds(1, 4000)]
    assert measured == pytest.approx([0.008, 0.019, 0.03])
    assert 0.019 < costs.seconds(16, 100) < 16 * 0.008


@pytest.mark.parametrize(("runs", "is_trusted"), [(1, False), (5, True)])
def test_a_draft_size_that_was_slow_only_once_is_soon_tried_again(runs, is_trusted):
    costs = StepCosts()
    for _ in range(runs):
        costs.observe(8, 100, 0.5)
    for _ in range(32):
        costs.observe(1, 100, 0.008)
    assert (costs.seconds(8, 100) > 8 * 0.008) is is_trusted
