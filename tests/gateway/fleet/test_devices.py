from types import SimpleNamespace

from backends.llama.device import Device
from backends.protocol import worker_pb2 as pb
from gateway.fleet import devices
from gateway.machine import Memory


def worker(name, resident, node="here", pid=1, **on_gpus):
    placed = [pb.Device(name=gpu, weights_bytes=size - 1, kv_bytes=1) for gpu, size in on_gpus.items()]
    loaded = pb.Loaded(placement=pb.Placement(devices=[*placed, pb.Device(name="CPU", weights_bytes=5)]))
    return SimpleNamespace(
        model=SimpleNamespace(name=name), memory_bytes=resident, node=node, pid=pid, loaded=loaded
    )


def summary(rows):
    return [
        (row["node"], row["name"], row["total_bytes"], [tuple(each.values()) for each in row["models"]])
        for row in rows
    ]


def test_replicas_add_up_and_an_empty_gpu_is_listed():
    workers = [worker("b", 10, CUDA0=30), worker("a", 7), worker("b", 11, CUDA0=30), worker("c", 0, pid=None)]
    gpus = [Device(name, "", True, 20, 80) for name in ("CUDA0", "CUDA1")]
    assert summary(devices.describe(workers, Memory(100, 40), gpus)) == [
        (None, "RAM", 100, [("a", 7), ("b", 21)]),
        (None, "CUDA0", 80, [("b", 60)]),
        (None, "CUDA1", 80, []),
    ]


def test_a_cluster_lists_each_node_without_a_size():
    workers = [worker("a", 7, "one", CUDA0=30), worker("a", 8, "two")]
    assert summary(devices.describe(workers, None, [])) == [
        ("one", "RAM", None, [("a", 7)]),
        ("one", "CUDA0", None, [("a", 30)]),
        ("two", "RAM", None, [("a", 8)]),
    ]
