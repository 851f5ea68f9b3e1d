import os

import psutil
import pytest

from gateway import machine

GIB = 1024**3


@pytest.fixture
def root(tmp_path):
    """`root({path: text})` gives a file system like Linux's, on a host with 64 GiB and cgroups v2."""

    def create(files):
        host = {
            "proc/meminfo": "MemTotal: 67108864 kB\nMemAvailable: 62914560 kB",
            "proc/self/cgroup": "0::/",
        }
        for name, text in (host | files).items():
            path = tmp_path / (name if name.startswith("proc/") else f"sys/fs/cgroup/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return create


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({"cpu.max": "200000 100000"}, 16, 2),
        ({"cpu.max": "50000 100000"}, 16, 1),
        ({"cpu.max": "250000 100000"}, 16, 2),
        ({"cpu.max": "max 100000"}, 3, 3),
        ({"cpu.max": "max 100000"}, 32, 16),
        ({"proc/self/cgroup": "0::/a/b", "a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 16, 3),
        (
            {"proc/self/cgroup": "3:cpu,cpuacct:/docker/x", "cpu/cpu.cfs_quota_us": 400000}
            | {"cpu/cpu.cfs_period_us": 100000},
            16,
            4,
        ),
        (
            {"proc/self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000},
            16,
            16,
        ),
    ],
)
def test_threads_follow_the_quota_and_the_affinity(root, monkeypatch, files, allowed, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    assert machine.cpu_threads(root(files)) == threads


@pytest.mark.parametrize(
    ("stat", "free_gib"),
    [
        (f"inactive_file {3 * GIB}", 3.5),
        ("inactive_file 0", 0.5),
        (f"inactive_file {GIB}\nactive_file {2 * GIB}\nfile_mapped {GIB}", 2.5),
        (f"inactive_file {2 * GIB}\nfile_mapped {GIB}\nshmem {GIB}", 2.5),
        (f"total_inactive_file {2 * GIB}\ntotal_mapped_file {2 * GIB}\ntotal_shmem {GIB}", 1.5),
    ],
)
def test_page_cache_counts_as_free_unless_it_is_mapped(root, stat, free_gib):
    files = {"memory.max": 4 * GIB, "memory.current": 7 * GIB // 2, "memory.stat": stat}
    assert machine.memory(root(files)) == machine.Memory(4 * GIB, free_gib * GIB)


@pytest.mark.parametrize(
    ("mapped_gib", "shared_gib", "worker_gib", "free_gib"),
    [(4, 0, 0, 56), (8, 8, 0, 60), (12, 8, 0, 56), (4, 8, 4, 56), (4, 8, 5, 56), (0, 8, 0, 60)],
)
def test_shared_memory_is_not_subtracted_twice(root, mapped_gib, shared_gib, worker_gib, free_gib):
    sizes = {"MemTotal": 64, "MemAvailable": 60, "Mapped": mapped_gib, "Shmem": shared_gib}
    meminfo = "\n".join(f"{name}: {gib << 20} kB" for name, gib in sizes.items())
    folder = root({"proc/meminfo": meminfo, "proc/7/status": f"RssFile:\t{worker_gib << 20} kB"})
    assert machine.memory(folder, [7, 8]).free_bytes == free_gib * GIB


def test_a_version_1_parent_limits_memory(root):
    files = {"proc/self/cgroup": "4:memory:/pod/box", "memory/pod/box/memory.limit_in_bytes": 2**63 - 4096}
    files |= {"memory/pod/memory.limit_in_bytes": 2 * GIB, "memory/pod/memory.usage_in_bytes": GIB}
    assert machine.memory(root(files)) == machine.Memory(2 * GIB, GIB)


def test_without_a_limit_the_host_counts(root):
    assert machine.memory(root({"memory.max": "max"})) == machine.Memory(64 * GIB, 60 * GIB)


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        ({"memory.events": "oom 5\noom_kill 2", "proc/vmstat": "oom_kill 9"}, 2),
        ({"proc/self/cgroup": "4:memory:/", "memory/memory.oom_control": "under_oom 0\noom_kill 3"}, 3),
        ({"proc/vmstat": "oom_kill 9"}, 9),
        ({}, None),
    ],
)
def test_the_nearest_count_of_oom_kills_is_read(root, files, kills):
    assert machine.oom_kills(root(files)) == kills


def test_cpu_flags(root):
    assert machine.cpu_flags(root({"proc/cpuinfo": "model\t: 1\nflags\t\t: sse2 avx"})) == {"sse2", "avx"}
