import sys
from random import Random

import pytest

from backends.threads.fast_cores import TRIAL_EVERY, FastCoreTrial, count_fast_cores


def choices(trial, steps, fast_s, all_s):
    """Steps get slower as the sequence grows, and one in twenty is disturbed."""
    random, made = Random(0), []
    for step in range(steps):
        made.append(only_fast := trial.uses_only_fast())
        noise = random.uniform(0.97, 1.03) * (3 if step % 20 == 7 else 1)
        trial.observe(only_fast, (fast_s if only_fast else all_s) * (1 + step / 500) * noise)
    return made


@pytest.mark.parametrize(("fast_s", "all_s"), [(1, 1.3), (1.3, 1)])
def test_the_faster_choice_wins_within_a_few_steps(fast_s, all_s):
    made = choices(FastCoreTrial(), 1000, fast_s, all_s)[6:]
    assert made.count(fast_s < all_s) > 0.97 * len(made)


def test_the_choice_follows_a_change():
    trial = FastCoreTrial()
    choices(trial, 100, 1, 1.3)
    choices(trial, 3 * TRIAL_EVERY, 1.3, 1)
    assert choices(trial, TRIAL_EVERY, 1.3, 1).count(True) == 1


def siblings(*lists):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(lists)}


def capacities(*values):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(values)}


INTEL = {"cpu_core/cpus": "0-3"} | siblings("0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no sysfs")
@pytest.mark.parametrize(
    ("files", "cpus", "count"),
    [
        (INTEL, range(8), 2),
        (INTEL, (2, 3, 4), 1),
        (INTEL, range(4), 0),
        (INTEL, range(4, 8), 0),
        ({"cpu_core/cpus": "0,2-3"}, range(6), 3),
        (capacities(414, 414, 870, 870, 1024), range(5), 3),
        (capacities(1024, 1024), range(2), 0),
        ({}, range(4), 0),
    ],
)
def test_fast_cores_are_counted(tmp_path, files, cpus, count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert count_fast_cores(cpus, tmp_path) == count
