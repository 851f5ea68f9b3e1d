"""A real Ray head and two nodes, on a network with no route out. The tests run in order, on one cluster."""

import hashlib
import re
from pathlib import Path

import pytest

from benchmarks.cluster import network
from benchmarks.cluster.ray_cluster import ADDRESS, RayCluster
from tests.support import needs
from tests.support.server import wait_for
from tests.support.supervision import Stream, add_troubled, report_named_in, troubled_server, worker_of
from tests.support.tiny_models import write_tiny_model

pytestmark = [
    pytest.mark.skipif(not network.is_possible(), reason="needs Linux user namespaces and iproute2"),
]

CALL_WITHOUT_THE_SECRET = """
import sys, grpc
try:
    grpc.insecure_channel(sys.argv[1]).unary_unary("/llamayard.v1.Worker/GetStatus")(b"", timeout=60)
except grpc.RpcError as error:
    print(error.code().name)
"""


@pytest.fixture(scope="module")
def cluster():
    needs.CLUSTER.claim()
    with RayCluster() as started:
        started.add_nodes(2, "--num-gpus=1", PYTHONPATH=str(Path(needs.__file__).with_name("nvml")))
        yield started


@pytest.fixture(scope="module")
def server(cluster):
    settings = {"RAY_ADDRESS": ADDRESS, "LLAMAYARD_ADDRESS": "127.0.0.1:0", "STALL_TIMEOUT": "8s"}
    gateway = troubled_server(
        cluster.folder, command=cluster.gateway_command, **settings, **cluster.environment
    )
    gateway.start()
    yield gateway
    gateway.stop()
    print(gateway.log)


def add_tiny(server, name, file, **config):
    path = write_tiny_model(server.models / file)
    server.add_model(name, parameters={"model": file}, context_size=256, kv_pool=256, **config)
    return path


def copies(cluster):
    files = (file for node in cluster.nodes for file in cluster.state_path(node).glob("weights-v1/sha256/*"))
    return {file: file.stat().st_ino for file in files if not file.suffix}


def ready(server, model, count):
    def found():
        workers = [worker for worker in server.workers(model) if worker["state"] == "ready"]
        return len(workers) == count and workers

    return wait_for(found, 240, f"{count} replicas of {model}")


def one_stream_on_each(server, model):
    """Keep two replicas busy. Gives the workers, and then their streams."""
    first, demand = Stream(server, model), Stream(server, model)
    workers = ready(server, model, 2)
    demand.close()
    wait_for(lambda: [worker["active"] for worker in server.workers(model)] == [1, 0])
    return workers, [first, Stream(server, model, [{"role": "user", "content": "Something else"}])]


def signal_remotely(cluster, worker, name):
    cluster.node(worker["node"]).run("sh", "-c", f"kill -{name} {worker['pid']}")


def test_a_node_reads_shared_weights_where_they_lie(cluster, server):
    add_tiny(server, "shared", "shared.gguf")
    assert server.chat("shared", max_tokens=3).json()["usage"]["completion_tokens"] == 3
    assert worker_of(server, "shared")["node"] in [node.address for node in cluster.nodes]
    assert copies(cluster) == {}


def test_small_models_share_a_gpu(server):
    names = ["shared", "second", "third"]
    for name in names[1:]:
        add_tiny(server, name, f"{name}.gguf")
        assert server.chat(name, max_tokens=1).status_code == 200
    # The cluster has two GPUs.
    assert sorted(worker["model"] for worker in server.workers()) == sorted(names)
    for name in names[1:]:
        server.http.post(f"/admin/models/{name}/unload").raise_for_status()


def test_other_weights_are_fetched_once_for_each_node(cluster, server):
    digest = hashlib.sha256(add_tiny(server, "sent", "unshared/sent.gguf").read_bytes()).hexdigest()
    expected = server.chat("shared", max_tokens=8, temperature=0).json()["choices"]
    held, nodes = {}, set()
    for _ in range(3):
        assert server.chat("sent", max_tokens=8, temperature=0).json()["choices"] == expected
        nodes.add(worker_of(server, "sent")["node"])
        server.http.post("/admin/models/sent/unload").raise_for_status()
        assert held.items() <= (held := copies(cluster)).items()
    assert [file.name for file in held] == [digest] * len(nodes)


def test_a_worker_answers_only_to_the_secret_of_its_launch(cluster, server):
    worker = worker_of(server, "shared")
    sockets = cluster.node(worker["node"]).run("ss", "--listening", "--tcp", "--numeric", "--processes")
    port = re.search(rf":(\d+) .*pid={worker['pid']},", sockets)[1]
    call = (cluster.gateway_command[0], "-c", CALL_WITHOUT_THE_SECRET, f"{worker['node']}:{port}")
    assert cluster.network.run(*call).strip() == "UNAUTHENTICATED"


def test_a_remote_crash_under_load_gives_a_whole_report(cluster, server):
    release = add_troubled(server, "pair", replicas=2)
    workers, (doomed, spared) = one_stream_on_each(server, "pair")
    assert workers[0]["node"] != workers[1]["node"]

    signal_remotely(cluster, workers[0], "SEGV")

    error = doomed.ending()
    report = report_named_in(server, error)
    assert (error["code"], report["signal"], report["phase"]) == ("worker_crashed", "SIGSEGV", "decode")
    assert (report["node"], report["pid"]) == (workers[0]["node"], workers[0]["pid"])
    assert "troubled.py" in report["stack"]
    assert "libc" in report["native_stack"]
    release.touch()
    assert spared.ending() == "stop"


def test_a_frozen_remote_worker_is_killed(cluster, server):
    stream = Stream(server, "pair", max_tokens=10**6)
    signal_remotely(cluster, worker_of(server, "pair"), "STOP")
    report = report_named_in(server, stream.ending())
    assert report["diagnosis"] == "suspended"
    assert "troubled.py" in report["stack"]


def test_a_node_that_falls_silent_counts_as_lost(cluster, server):
    cluster.add_nodes(1)
    release = add_troubled(server, "hushed", replicas=2)
    workers, (doomed, spared) = one_stream_on_each(server, "hushed")

    cluster.node(workers[0]["node"]).unplug()

    error = doomed.ending()
    report = report_named_in(server, error)
    assert (error["code"], report["diagnosis"]) == ("worker_crashed", "node_lost")
    assert workers[0]["node"] not in {worker["node"] for worker in ready(server, "hushed", 2)}
    release.touch()
    assert spared.ending() == "stop"


def test_a_lost_node_costs_only_its_requests_and_its_replica_starts_elsewhere(cluster, server):
    release = add_troubled(server, "spread", replicas=2)
    workers, (doomed, spared) = one_stream_on_each(server, "spread")

    cluster.node(workers[0]["node"]).close()

    report = report_named_in(server, doomed.ending())
    assert (report["diagnosis"], report["node"]) == ("node_lost", workers[0]["node"])
    assert server.chat("spread", max_tokens=1).status_code == 200
    assert {worker["node"] for worker in ready(server, "spread", 2)} == {workers[1]["node"]}
    release.touch()
    assert spared.ending() == "stop"


def test_no_remote_worker_outlives_a_killed_gateway(cluster, server):
    node = cluster.node(ready(server, "spread", 2)[0]["node"])

    def workers_there():
        return node.run("sh", "-c", "cat /proc/[0-9]*/cmdline || true").count("backends.worker")

    assert workers_there() >= 2
    server.process.kill()
    wait_for(lambda: workers_there() == 0, 120)
