"""Supervision, placement and memory of the real llama.cpp worker."""

import os
import signal

import pytest

from tests.support import weights
from tests.support.server import wait_for
from tests.support.supervision import (
    Stream,
    error_of,
    has_ended,
    process_of,
    report_named_in,
    reports_of,
    requests_of,
    send_unread,
    wait_for_requests,
    worker_of,
)
from tests.support.tiny_models import write_tiny_model

SETTINGS = {"PROMPT_CACHE_RAM": 0, "PROMPT_CACHE_DISK": 0}
# A tiny model never ends its reply, so with this context it writes for minutes.
ENDLESS = 2**17
PARTS = ("weights_bytes", "kv_bytes", "compute_bytes")


def add_tiny(server, name, context_size=ENDLESS, **config):
    path = write_tiny_model(server.models / f"{name}.gguf", context_size=context_size)
    server.add_model(name, path, context_size=context_size, kv_pool=context_size, **config)
    return path


def generating(server, name):
    stream = Stream(server, name, temperature=0)
    stream.read_text()
    return stream


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGILL", "SIGKILL"])
def test_a_signal_in_the_middle_of_a_reply(server, name):
    add_tiny(server, name)
    stream = generating(server, name)

    process_of(server, name).send_signal(signal.Signals[name])

    error = stream.ending()
    report = report_named_in(server, error)
    assert (error["code"], report["signal"], report["phase"]) == ("worker_crashed", name, "decode")
    assert (report["settings"]["context_size"], report["settings"]["batch"]) == (ENDLESS, 512)
    assert report["requests"][0]["prompt_tokens"] > 0
    assert name == "SIGKILL" or "engine/core.py" in report["stack"]
    assert server.chat(name, max_tokens=1).status_code == 200


def test_weights_cut_short_under_mmap_are_named(server):
    path = add_tiny(server, "shrunk")
    stream = generating(server, "shrunk")

    os.truncate(path, 4096)

    report = report_named_in(server, stream.ending())
    assert report["signal"] == "SIGBUS"
    assert "weights changed on disk" in report["cause"]
    assert "libggml" in report["native_stack"]
    assert "cut off" in error_of(server.chat("shrunk"), 503, "model_load_failed")["message"]
    add_tiny(server, "shrunk")
    assert server.chat("shrunk", max_tokens=1).status_code == 200


def test_a_frozen_engine_has_its_stack_taken(serve):
    server = serve(STALL_TIMEOUT="4s")
    add_tiny(server, "frozen")
    stream, worker = generating(server, "frozen"), process_of(server, "frozen")

    worker.suspend()

    error = stream.ending()
    report = report_named_in(server, error)
    assert (error["code"], report["phase"]) == ("worker_stalled", "decode")
    assert "engine/core.py" in report["stack"]
    assert has_ended(worker)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[: len(whole) // 2], "cut off"),
        (lambda whole: b"<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda whole: whole.replace(b"llama", b"llamo"), "unknown model architecture"),
    ],
    ids=["empty", "cut-off", "html", "lfs", "architecture"],
)
def test_weights_that_cannot_load_say_why(server, request, spoil, words):
    name = request.node.callspec.id
    path = add_tiny(server, name, 256)
    path.write_bytes(spoil(path.read_bytes()))
    assert words in error_of(server.chat(name), 503, "model_load_failed")["message"]
    assert server.workers(name) == []


def test_a_failed_check_in_llama_cpp_is_quoted(server):
    add_tiny(server, "asserting", 256, overrides=["llama.block_count=int:0"])
    error = server.chat("asserting").json()["error"]
    report = report_named_in(server, error)
    assert (report["signal"], report["diagnosis"]) == ("SIGABRT", "ggml_assert")
    assert "GGML_ASSERT" in error["message"]


def test_layers_asked_of_a_gpu_that_is_not_there(server):
    add_tiny(server, "hopeful", 256, gpu_layers=70)
    add_tiny(server, "demanding", 256, gpu_layers=70, gpu_required=True)
    receipt = server.chat("hopeful", max_tokens=1).json()["llamayard"]
    worker = worker_of(server, "hopeful")
    placement = worker["placement"]
    if placement["gpu_layers"]:
        pytest.skip("this machine has a GPU")

    (device,) = placement["devices"]
    assert (receipt["device"], receipt["placement"]) == ("CPU", placement)
    assert (device["name"], device["layers"], placement["total_layers"]) == ("CPU", 3, 3)
    assert all(device[part] > 0 for part in PARTS)
    assert placement["reason"].startswith(("no GPU support in this build", "no driver", "no visible device"))
    for shown in (*worker["warnings"], server.log, server.cli("ps").stdout):
        assert placement["reason"] in shown
    assert placement["reason"] in error_of(server.chat("demanding"), 503, "model_load_failed")["message"]


def test_a_model_that_cannot_fit_is_refused_before_any_process_starts(server):
    add_tiny(server, "vast", 256)
    server.add_model("vast", server.models / "vast.gguf", context_size=2**20, kv_pool=2**31 - 256)
    message = error_of(server.chat("vast"), 503, "model_load_failed")["message"]
    assert "TiB of memory" in message
    assert "is available" in message
    assert "Loading 'vast'" not in server.log


def test_a_cancel_in_the_prompt_stops_the_work_and_does_no_harm(server, smollm2):
    server.add_model("reader", smollm2, context_size=4096, kv_pool=4096, parallel=1, parameters={"batch": 32})

    def greeting():
        return server.chat("reader", temperature=0, max_tokens=4).json()["choices"][0]["message"]

    cold = greeting()
    with send_unread(server, "reader", [{"role": "user", "content": " apple" * 4000}], stream=True):
        wait_for_requests(server, "reader", 1, "prefill")
        read = wait_for(lambda: (used := worker_of(server, "reader")["kv_used"]) > 100 and used)
    wait_for(lambda: not requests_of(server, "reader"))

    assert greeting() == cold
    assert worker_of(server, "reader")["kv_used"] < read + 1000
    assert reports_of(server, "reader") == []


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ("smollm2", {"context_size": 4096, "kv_pool": 4096}),
        (
            "smollm2",
            {"context_size": 512, "kv_pool": 512, "cache_type_k": "q8_0", "parameters": {"batch": 64}},
        ),
        ("minilm", {}),
    ],
)
def test_the_estimate_is_within_15_percent(server, model, config):
    server.add_model("weighed", weights.pulled(model) / f"{model}.gguf", **config)
    server.http.post("/admin/models/weighed/load").raise_for_status()
    worker = worker_of(server, "weighed")
    server.http.post("/admin/models/weighed/unload")

    allocated = sum(device[part] for device in worker["placement"]["devices"] for part in PARTS)
    assert sum(worker["estimate"][part] for part in PARTS) == pytest.approx(allocated, rel=0.15)
    if not worker["placement"]["gpu_layers"]:
        assert worker["estimated_bytes"] == pytest.approx(worker["memory_bytes"], rel=0.15)
