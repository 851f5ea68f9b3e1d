"""The policy on plain samples, and on a simulated machine that shares its cores evenly among threads."""

from random import Random

import pytest

from backends.threads.policy import MAX_BACKOFF_S, Sample, ThreadPolicy

TICK_S = 0.04


def policy_for(threads, cores=None):
    policy = ThreadPolicy(cores or threads)
    policy.allow(threads)
    return policy


def run(policies, cores, seconds, busy=0.0, *, gives_way=False, computes=True):
    """Returns the counts at each tick. `busy` threads of other processes run beside the models."""
    history = []
    for _ in range(round(seconds / TICK_S)):
        counts = [policy.count if computes else 0 for policy in policies]
        share = min(1, cores / max(1, sum(counts) + (0 if gives_way else busy)))
        idle = max(0, cores - sum(counts) - busy)
        for policy, count in zip(policies, counts, strict=True):
            # Threads that sleep at barriers leave a busy process its whole core.
            free = min(count * share + idle, cores if policy.spins else max(1, cores - busy))
            policy.observe(Sample(TICK_S, count, count * (1 - share), free))
        history.append([policy.count for policy in policies])
    return history


def share_of(history, is_true):
    return sum(map(is_true, history)) / len(history)


@pytest.mark.parametrize("cores", [2, 8, 64])
def test_an_idle_machine_keeps_every_thread_spinning(cores):
    policy = policy_for(cores)
    assert set(map(tuple, run([policy], cores, 10, busy=0.1))) == {(cores,)}
    assert policy.is_settled


@pytest.mark.parametrize(("wanted", "cores", "count"), [(3, 8, 3), (8, 2, 2), (1, 8, 1)])
def test_the_count_stays_under_what_was_asked_for_and_under_the_cores(wanted, cores, count):
    assert max(run([policy_for(wanted, cores)], cores, 10)) == [count]


def test_spinning_stops_at_the_first_sign_and_a_short_burst_costs_no_thread():
    policy = policy_for(2)
    policy.observe(Sample(TICK_S, 2, waiting=1, free=0))
    assert (policy.count, policy.spins) == (2, False)
    assert run([policy], 2, 0.2) == [[2]] * 5
    assert policy.is_settled


@pytest.mark.parametrize(("cores", "busy"), [(2, 1), (2, 8), (4, 1), (8, 3), (16, 8), (64, 40)])
def test_threads_are_shed_and_taken_back(cores, busy):
    policy, fitting = policy_for(cores), max(1, cores - busy)
    assert run([policy], cores, 0.16, busy)[-1] < [cores]
    run([policy], cores, 10, busy)
    assert share_of(run([policy], cores, 60, busy), lambda counts: counts == [fitting]) > 0.9
    assert run([policy], cores, 2.5)[-1] == [cores]


def test_threads_are_taken_back_between_requests_and_not_while_the_cores_are_taken():
    policy = policy_for(2)
    run([policy], 2, 1, busy=1)
    assert max(run([policy], 2, 60, busy=1, computes=False)) == [1]
    assert run([policy], 2, 0.6, computes=False)[-1] == [2]
    assert policy.is_settled


def test_a_step_that_began_with_more_threads_does_not_spin_or_shed_more():
    policy = policy_for(8)
    while policy.count == 8:
        policy.observe(Sample(TICK_S, 8, waiting=2, free=6))
    for _ in range(20):
        policy.observe(Sample(TICK_S, 8, waiting=3, free=4))
        assert (policy.count, policy.spins) == (6, False)
    policy.observe(Sample(TICK_S, 6, waiting=0, free=6))
    assert policy.spins


def test_cores_are_taken_from_work_that_gives_way():
    policy = policy_for(4)
    run([policy], 4, 5, busy=8)
    assert policy.count == 1
    assert run([policy], 4, MAX_BACKOFF_S + 3, busy=8, gives_way=True)[-1] == [4]


@pytest.mark.parametrize("cores", [2, 4, 16])
def test_two_models_share_the_cores(cores):
    first, second = policy_for(cores), policy_for(cores)
    run([first], cores, 1)
    run([first, second], cores, 3)
    history = run([first, second], cores, 60)
    assert share_of(history, lambda counts: sum(counts) == cores) > 0.85
    assert min(map(min, history)) >= cores // 2 - 1
    assert run([first], cores, 2)[-1] == [cores]


@pytest.mark.parametrize("seed", range(20))
def test_any_history_keeps_the_count_in_range_and_ends_in_recovery(seed):
    random = Random(seed)
    cores = random.randint(2, 32)
    policy = policy_for(cores)
    for _ in range(300):
        threads = random.choice((0, policy.count, random.randint(1, cores)))
        policy.observe(Sample(random.uniform(0, 0.5), threads, random.random(), random.uniform(0, cores + 1)))
        assert 1 <= policy.count <= cores
    run([policy], cores, 3)
    assert policy.count == cores and policy.is_settled


def test_waiting_between_short_requests_costs_no_thread():
    policy = policy_for(2)
    for _ in range(100):
        policy.observe(Sample(TICK_S, 2, waiting=0.5, free=1.4, between_steps=0.4))
        assert policy.count == 2 and policy.is_settled
    policy.observe(Sample(TICK_S, 2, waiting=0.9, free=1, between_steps=0.1))
    assert not policy.spins
