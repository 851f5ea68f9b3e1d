import json
from dataclasses import asdict, replace
from unittest.mock import Mock

import pytest

from gateway import machine
from gateway.catalog import Catalog
from gateway.doctor import fallback as doctor
from gateway.fleet.crashes.diagnosis import NativeFault
from gateway.fleet.crashes.postmortem import Outcome
from gateway.fleet.crashes.recovery import after_crash, fallbacks_for, suspects
from gateway.fleet.fallback import build_id
from gateway.fleet.fallback.optional_paths import announced_by
from gateway.fleet.fallback.store import MAX_FALLBACKS, Fallback, Fallbacks
from gateway.fleet.launch.launcher import Exit
from gateway.settings import Settings
from tests.support.server import ServerFolder
from tests.support.tiny_models import write_tiny_model

CRASHED = Fallback("repack", "build-a", "node-a", "chat", "SIGILL", "crash-1")


@pytest.fixture
def model(tmp_path):
    def read(**config):
        folder = ServerFolder(tmp_path)
        folder.add_model("chat", write_tiny_model(folder.models / "chat.gguf"), **config)
        return Catalog(Settings(models_path=folder.models, state_path=folder.state)).find("chat")

    return read


@pytest.mark.parametrize(
    ("buffer", "is_extra"),
    [("AMX", True), ("CPU_REPACK", True), ("CPU_KLEIDIAI", True), ("CPU_Mapped", False), ("CUDA0", False)],
)
def test_the_log_shows_weights_in_an_extra_buffer(buffer, is_extra):
    line = f"load_tensors: {buffer:>12} model buffer size =    59.06 MiB"
    assert announced_by(line) == ["repack"] * is_extra


@pytest.mark.parametrize(
    ("signal", "library", "frames", "is_suspect"),
    [
        ("SIGILL", "libggml-cpu-sapphirerapids.so", ("libggml-cpu-sapphirerapids.so+0x1",), True),
        ("SIGSEGV", "libc.so.6", ("libc.so.6+0x1", "repack (libggml-cpu.so.0+0x2)"), True),
        ("SIGILL", "", (), True),
        ("SIGBUS", "", ("+0x1", "libgomp.so.1+0x2", "libc.so.6+0x3"), True),
        ("SIGSEGV", "libllama.so", ("llama_grammar_accept (libllama.so+0x1)",), False),
        ("SIGSEGV", "libcuda.so.1", ("libcuda.so.1+0x1", "libggml-cuda.so+0x2"), False),
        ("SIGABRT", "libggml-cpu.so.0", ("libggml-cpu.so.0+0x1",), False),
    ],
)
def test_a_path_is_suspect_if_it_was_in_use_and_the_stack_does_not_clear_it(
    signal, library, frames, is_suspect
):
    fault = NativeFault(signal=signal, library=library, function="", frames=frames)
    assert suspects(fault, ["repack"]) == ["repack"] * is_suspect
    assert suspects(fault, []) == []


@pytest.mark.parametrize(
    ("frames", "blamed"),
    [
        (("dot_rows (libllamayard-attention-0.so+0x1)", "(libggml-cpu.so+0x1)"), ["attention_kernel"]),
        (
            ("(libc.so.6+0x1)", "(libllamayard-attention-0.so+0x1)", "(libggml-cpu.so+0x1)"),
            ["attention_kernel"],
        ),
        (("(libggml-cpu.so+0x1)", "(libllama.so+0x1)"), ["repack"]),
        ((), ["repack", "attention_kernel"]),
    ],
)
def test_the_innermost_path_on_the_stack_is_blamed(frames, blamed):
    assert suspects(NativeFault("SIGSEGV", "", "", frames), ["repack", "attention_kernel"]) == blamed


def test_the_first_reason_stands_and_old_builds_make_way(tmp_path):
    Fallbacks(tmp_path).add([CRASHED])
    Fallbacks(tmp_path).add([replace(CRASHED, model="later")])
    assert Fallbacks(tmp_path).read() == [CRASHED]

    newer = [replace(CRASHED, build_id=str(number)) for number in range(MAX_FALLBACKS)]
    Fallbacks(tmp_path).add(newer)
    assert Fallbacks(tmp_path).read() == newer


def test_only_the_same_crash_withdraws_a_fallback_and_then_on_every_node(tmp_path):
    fallbacks, both = Fallbacks(tmp_path), [CRASHED, replace(CRASHED, build_id="build-b")]
    fallbacks.add(both)

    assert fallbacks.withdraw("other", "SIGILL", ["repack"]) == []
    assert fallbacks.withdraw("chat", "SIGSEGV", ["repack"]) == []
    assert fallbacks.withdraw("chat", "SIGILL", []) == []
    assert fallbacks.withdraw("chat", "SIGILL", ["repack"]) == both
    assert Fallbacks(tmp_path).read() == []


@pytest.mark.parametrize(
    "stored",
    [
        *(b"", b"\xff{", b"[]", b"null", b"[" * 100_000, b'{"version": 1, "disabled": [1]}'),
        json.dumps({"version": 2, "disabled": [asdict(CRASHED)]}).encode(),
        json.dumps({"version": 1, "disabled": [asdict(CRASHED) | {"name": []}]}).encode(),
        json.dumps({"version": 1, "disabled": [asdict(CRASHED) | {"name": "mmap"}]}).encode(),
    ],
    ids=range(9),
)
def test_a_damaged_file_holds_nothing_and_is_replaced(tmp_path, stored):
    fallbacks = Fallbacks(tmp_path)
    fallbacks.file.write_bytes(stored)

    assert fallbacks.read() == []
    fallbacks.add([CRASHED])
    assert Fallbacks(tmp_path).read() == [CRASHED]


def test_a_folder_that_cannot_be_written_still_lets_this_server_remember(tmp_path):
    (tmp_path / "file").touch()
    fallbacks = Fallbacks(tmp_path / "file" / "state")
    fallbacks.add([CRASHED])
    assert fallbacks.read() == [CRASHED]


def test_a_new_build_or_another_cpu_is_another_id(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    monkeypatch.setattr(build_id, "_cpu", build_id._cpu.__wrapped__)
    library = tmp_path / "libggml-cpu.so"
    library.write_bytes(b"old")
    first = build_id.build_id()
    assert build_id.build_id() == first
    library.write_bytes(b"rebuilt")
    rebuilt = build_id.build_id()
    monkeypatch.setattr(machine, "cpu_flags", lambda: frozenset(["amx_tile"]))
    assert len({first, rebuilt, build_id.build_id()}) == 3


def test_a_fallback_holds_for_its_own_build_and_yields_to_the_config(tmp_path, model):
    fallbacks = Fallbacks(tmp_path)
    fallbacks.add([CRASHED])

    assert fallbacks_for(model(), "build-a", fallbacks) == [CRASHED]
    assert fallbacks_for(model(), "build-b", fallbacks) == []
    assert fallbacks_for(model(repack=True), "build-a", fallbacks) == []


def test_doctor_names_another_build_only_on_a_cluster(tmp_path):
    Fallbacks(tmp_path).add([CRASHED])

    assert list(doctor.examine(Settings(state_path=tmp_path))) == []
    (finding,) = doctor.examine(Settings(state_path=tmp_path, ray_address="auto"))
    assert "node-a" in finding.message


@pytest.mark.parametrize(
    ("config", "is_on"),
    [
        ({"repack": False}, False),
        ({"options": ["--no-repack"]}, False),
        ({"options": ["repack:false"]}, False),
        ({"options": ["--repack"]}, True),
        ({"options": ["-nr"], "repack": True}, True),
    ],
)
def test_each_spelling_of_the_switch(model, config, is_on):
    llama = model(**config).spec.llama
    assert llama.HasField("repack") and llama.repack is is_on


@pytest.mark.parametrize(("cut_short", "disabled"), [(False, ("repack",)), (True, ())])
def test_a_sigill_of_unknown_origin_counts_only_if_the_stacks_are_whole(tmp_path, cut_short, disabled):
    folder = ServerFolder(tmp_path)
    folder.add_model("chat", write_tiny_model(tmp_path / "chat.gguf"))
    model = Catalog(Settings(models_path=folder.models)).find("chat")
    worker = Mock(model=model, build_id="build-a", node="node-a", files_changed=lambda: False)
    ended = Exit("SIGILL", optional_paths=("repack",), stacks_cut_short=cut_short)
    outcome = Outcome({"id": "crash-1", "diagnosis": "sigill"}, Mock(), None)
    assert after_crash(worker, ended, outcome, Fallbacks(tmp_path)).disabled == disabled
