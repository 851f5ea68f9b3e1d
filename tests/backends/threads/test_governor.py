"""The governor on real threads and OpenMP. Each test has a process, since a governor never ends."""

import subprocess
import sys
import textwrap

import pytest

from backends.threads.meter import allowed_cpus
from tests.support.native_faults import compile_library

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(allowed_cpus()) < 2, reason="It needs Linux and two cores"
)

TEAM = """
#include <omp.h>
int team(int threads, int barriers) {
    int size = 0;
    #pragma omp parallel num_threads(threads)
    {
        #pragma omp single
        size = omp_get_num_threads();
        for (int i = 0; i < barriers; i++) {
            #pragma omp barrier
        }
    }
    return size;
}
"""
START = """
import ctypes, os, sys, time
from backends.threads import governor as module
team, governor = ctypes.CDLL(sys.argv[1]).team, module.governor
def use_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    library = compile_library(tmp_path_factory.mktemp("team"), TEAM, "-fopenmp")

    def run(script):
        command = (sys.executable, "-c", START + textwrap.dedent(script), library)
        return subprocess.run(
            command, stdout=subprocess.PIPE, text=True, check=True, timeout=120
        ).stdout.split()

    return run


def test_threads_that_meet_on_one_core_stop_spinning_within_their_step(run):
    """Spinning, each of these barriers would take a millisecond of CPU time or more."""
    (cpu_s,) = run("""
        # The other cores must not count as free, or the policy would try to spin again.
        governor._meter._read_idle_s = lambda: 0
        use_one_core()
        with governor.step(2) as threads:
            assert team(threads, 20_000) == 2
        print(time.process_time())
    """)
    assert float(cpu_s) < 10


def test_a_long_step_gets_fewer_threads_and_then_all_again(run):
    assert run("""
        idle_rate = 0
        governor._meter._read_idle_s = lambda: idle_rate * time.monotonic()
        use_one_core()
        with governor.long_step(2) as threads:
            for size in (1, 2):
                while team(threads, 100) != size:
                    governor.adapt()
                print(threads, governor.in_use)
                idle_rate = 1
        print(team(3, 0))
    """) == ["2", "1", "2", "2", "3"]


def test_steps_that_run_at_once_share_the_threads(run):
    assert run("""
        from concurrent.futures import ThreadPoolExecutor
        def second():
            with governor.step(2) as threads:
                return threads, governor.in_use
        with governor.step(2) as first:
            print(first, *ThreadPoolExecutor().submit(second).result())
        print(*second())
    """) == ["2", "1", "3", "2", "2"]


def test_slow_cores_are_left_out_of_the_steps_that_they_slow(run):
    assert run("""
        import types
        now = 0
        module.time = types.SimpleNamespace(perf_counter=lambda: now, sleep=lambda _: time.sleep(600))
        module.count_fast_cores = lambda cpus: 1
        for _ in range(10):
            chosen = []
            for tokens, seconds in ((1, {1: 2, 2: 3}), (64, {1: 30, 2: 20})):
                with governor.step(2, "model", tokens) as threads:
                    now += seconds[threads]
                chosen.append(threads)
        print(*chosen)
    """) == ["1", "2"]


def test_a_sample_says_how_much_of_its_time_lay_between_steps(run):
    shares = run("""
        import queue
        samples = queue.SimpleQueue()
        def next_share():
            while not samples.empty():
                samples.get()
            # The first of these may have begun earlier.
            return [samples.get().between_steps for _ in range(3)][-1]
        module.ThreadPolicy.observe = lambda policy, sample: samples.put(sample)
        module.ThreadPolicy.is_settled = False
        with governor.step(2):
            during = min(next_share() for _ in range(3))
        print(during, next_share())
    """)
    assert list(map(float, shares)) == [pytest.approx(0, abs=0.3), 1]
