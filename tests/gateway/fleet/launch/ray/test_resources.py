import platform

import pytest

from gateway.fleet.launch.ray.connection import not_joined, object_store_warning
from gateway.fleet.launch.ray.gpus import gpu_share

GIB = 1024**3


@pytest.mark.parametrize(
    ("worker_gib", "cards_gib", "share"),
    [(1.5, [8], 0.25), (1.5, [80, 8], 0.25), (0.01, [141], 0.01), (9, [8], 1), (1, [8, 0], 1), (1, [], 1)],
)
def test_a_worker_reserves_its_part_of_the_smallest_card(worker_gib, cards_gib, share):
    assert gpu_share(int(worker_gib * GIB), [each * GIB for each in cards_gib]) == share


def test_only_a_large_object_store_is_reported():
    def warning(store_bytes):
        resources = {"memory": 44.0 * GIB, "object_store_memory": float(store_bytes)}
        return object_store_warning({"NodeManagerAddress": "node1", "Resources": resources})

    assert "node1" in warning(19 * GIB)
    assert "--object-store-memory=134217728" in warning(19 * GIB)
    assert warning(134217728) is None


@pytest.mark.slow
def test_the_remedy_for_another_patch_version_of_python_works(monkeypatch):
    import ray
    from ray._private.utils import check_version_info

    major, minor, _ = platform.python_version_tuple()
    cluster = {"ray_version": ray.__version__, "python_version": f"{major}.{minor}.99"}
    with pytest.raises(RuntimeError) as refusal:
        check_version_info(cluster, "node")
    error = not_joined("auto", refusal.value)
    assert f"{major}.{minor}.99" in error.cause
    assert platform.python_version() in error.cause
    assert not error.retryable

    [assignment] = (word for word in error.remedy.split() if "=" in word)
    monkeypatch.setenv(*assignment.split("="))
    check_version_info(cluster, "node")
