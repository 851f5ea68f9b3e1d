"""A real worker whose repacked kernels fault, and the start without them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, GGUFWriter, quantize

from tests.support import needs
from tests.support.server import wait_for
from tests.support.supervision import Stream, error_of, process_of, report_named_in, reports_of, worker_of
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fault is injected with LD_PRELOAD")

SOURCE = Path(__file__).parents[2] / "support" / "faulty_kernels.c"
# More than the single token of a warm-up, and than the heads of a tiny model.
BATCH = 8
ENDLESS = 2**16


def write_q4_0(path, plain):
    reader, writer = GGUFReader(plain), GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            items = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], items)
    for tensor in reader.tensors:
        kind = GGMLQuantizationType.Q4_0 if tensor.data.ndim == 2 else GGMLQuantizationType.F32
        writer.add_tensor(tensor.name, quantize(tensor.data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Kernels:
    """Tiny weights, and the library that makes new workers fault."""

    def __init__(self, folder):
        needs.COMPILER.claim()
        self.library, self._fault = folder / "faulty.so", folder / "fault"
        define = f'-DFAULT_FILE="{self._fault}"'
        subprocess.run(["cc", "-shared", "-fPIC", define, "-o", self.library, SOURCE, "-ldl"], check=True)
        self.plain = write_tiny_model(folder / "plain.gguf", context_size=ENDLESS)
        self.q4_0 = write_q4_0(folder / "q4_0.gguf", self.plain)

    def fault(self, number=signal.SIGILL, tokens=BATCH, thread=0, only_extra=True, after_calls=0):
        self._fault.write_text(f"{number:d} {tokens} {thread} {only_extra:d} {after_calls}")

    def mend(self):
        self._fault.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def server(serve, kernels):
    """It has the model `tiny`, with weights that every CPU with AVX2 or NEON repacks."""
    kernels.mend()
    server = serve(LD_PRELOAD=kernels.library)
    server.add_model("tiny", kernels.q4_0, context_size=256)
    yield server
    assert "Traceback" not in server.log


def answer(server, model="tiny", **fields):
    return server.chat(model, max_tokens=4, temperature=0, **fields).raise_for_status().json()


def disabled(reply):
    return [each["name"] for each in reply["llamayard"]["placement"]["disabled_paths"]]


def remembered(server):
    file = server.state / "fallbacks.json"
    return [each["name"] for each in json.loads(file.read_text())["disabled"]] if file.exists() else []


def test_a_fault_in_the_first_batch_costs_no_request_and_is_told_and_remembered(server, kernels, background):
    server.add_model("off", kernels.q4_0, context_size=256, repack=False)
    kernels.fault()
    expected = answer(server, "off")

    waiting = [background(answer, server) for _ in range(3)]
    stream = Stream(server, "tiny", max_tokens=4)

    assert stream.ending() == "length"
    replies = [each.result() for each in waiting]
    assert [reply["choices"] for reply in replies] == [expected["choices"]] * 3
    (report,) = server.get("/admin/crashes")
    assert (report["model"], report["signal"], report["disabled_paths"]) == ("tiny", "SIGILL", ["repack"])
    (path,) = replies[0]["llamayard"]["placement"]["disabled_paths"]
    assert report["id"] in path["cause"] and "2.5 times" in path["cost"] and "make dist" in path["remedy"]
    assert "repack: false" in expected["llamayard"]["placement"]["disabled_paths"][0]["cause"]
    (finding,) = [
        each for each in json.loads(server.cli("doctor", "--json").stdout) if each["check"] == "fallback"
    ]
    assert finding["status"] == "warning"
    for shown in (
        server.cli("ps").stdout,
        f"{finding['message']} {finding['remedy']}",
        " ".join(worker_of(server, "tiny")["warnings"]),
        server.log,
    ):
        assert all(path[part] in shown for part in ("cause", "cost", "remedy"))

    server.restart()
    server.add_model("other", kernels.q4_0, context_size=256)
    assert disabled(answer(server, "other")) == ["repack"]
    assert len(server.get("/admin/crashes")) == 1


@pytest.mark.parametrize(
    ("fault", "config"),
    [
        ({"tokens": 1}, {}),
        ({"number": signal.SIGSEGV, "thread": 1}, {"threads": 2}),
    ],
    ids=["in the warm-up", "in a thread of the pool"],
)
def test_wherever_it_faults_the_request_is_served(server, kernels, fault, config):
    server.add_model("tiny", kernels.q4_0, context_size=256, **config)
    kernels.fault(**fault)

    assert disabled(answer(server)) == ["repack"]
    assert len(reports_of(server, "tiny")) == 1


def test_embeddings_are_served(server, kernels):
    server.add_model("vectors", kernels.q4_0, context_size=256, embeddings=True)
    kernels.fault()

    reply = server.http.post("/v1/embeddings", json={"model": "vectors", "input": [" apple" * 20, "red"]})

    assert len(reply.raise_for_status().json()["data"]) == 2
    assert disabled(reply.json()) == ["repack"]


def test_a_fault_in_the_draft_model_costs_no_request(server, kernels):
    server.add_model("drafted", kernels.plain, context_size=256, draft_model=kernels.q4_0.name)
    kernels.fault()

    reply = server.chat("drafted", max_tokens=64, temperature=0).raise_for_status().json()

    assert disabled(reply) == ["repack"] and reply["llamayard"]["drafted_tokens"]
    assert len(reports_of(server, "drafted")) == 1


def test_a_reply_that_has_begun_is_not_repeated(server, kernels):
    server.add_model("tiny", kernels.q4_0, context_size=ENDLESS, kv_pool=ENDLESS, speculation=False)
    kernels.fault(tokens=1, after_calls=30_000)
    stream = Stream(server, "tiny", temperature=0)
    stream.read_text()

    error = stream.ending()

    assert error["code"] == "worker_crashed"
    assert "without weight repacking" in report_named_in(server, error)["remedy"]
    assert disabled(answer(server)) == ["repack"]


@pytest.mark.parametrize("tokens", [1, BATCH], ids=["loading", "serving"])
def test_a_crash_that_recurs_without_the_path_is_an_error_and_is_forgotten(server, kernels, tokens):
    kernels.fault(tokens=tokens, only_extra=False)

    error_of(server.chat("tiny"), 502, "worker_crashed")

    assert [report["settings"].get("repack") for report in reports_of(server, "tiny")] == [False, None]
    assert remembered(server) == []
    kernels.mend()
    assert disabled(answer(server)) == []


def test_other_models_get_their_speed_back_when_a_fallback_is_withdrawn(server, kernels):
    server.add_model("other", kernels.q4_0, context_size=256, pinned=True)
    kernels.fault()
    assert disabled(answer(server)) == disabled(answer(server, "other")) == ["repack"]
    server.http.post("/admin/models/tiny/unload").raise_for_status()
    kernels.fault(only_extra=False)

    error_of(server.chat("tiny", [{"role": "user", "content": " apple" * 20}]), 502, "worker_crashed")

    kernels.mend()
    assert disabled(answer(server, "other")) == []


def test_signals_from_outside_switch_nothing_off(server, kernels):
    server.add_model("tiny", kernels.q4_0, context_size=ENDLESS, kv_pool=ENDLESS)
    for number in (signal.SIGSEGV, signal.SIGILL, signal.SIGKILL):
        stream = Stream(server, "tiny", temperature=0)
        stream.read_text()
        process_of(server, "tiny").send_signal(number)
        assert stream.ending()["code"] == "worker_crashed"

    assert disabled(answer(server)) == remembered(server) == []


def test_weights_cut_short_switch_nothing_off(server, kernels):
    path = Path(shutil.copy(kernels.q4_0, server.models / "own.gguf"))
    server.add_model("own", path, context_size=ENDLESS, kv_pool=ENDLESS)
    stream = Stream(server, "own", temperature=0)
    stream.read_text()

    os.truncate(path, 0)

    assert report_named_in(server, stream.ending())["signal"] == "SIGBUS"
    assert remembered(server) == []


def test_a_config_that_insists_wins(server, kernels):
    server.add_model("insists", kernels.q4_0, context_size=256, repack=True)
    kernels.fault()

    assert "Remove `repack: true`" in error_of(server.chat("insists"), 502, "worker_crashed")["message"]
    assert remembered(server) == []
    assert disabled(answer(server)) == ["repack"]
    error_of(server.chat("insists"), 502, "worker_crashed")


def test_prompts_saved_by_other_kernels_are_not_reused(server, kernels):
    messages = [{"role": "user", "content": " apple" * 600}]

    def source(**config):
        server.add_model("long", kernels.q4_0, context_size=1024, **config)
        reply = answer(server, "long", messages=messages)
        server.http.post("/admin/models/long/unload").raise_for_status()
        wait_for(lambda: not server.workers("long"))
        return reply["llamayard"]["cache"]["source"]

    assert [source(), source(repack=False), source(repack=True)] == ["none", "none", "disk"]
