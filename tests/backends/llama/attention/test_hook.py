"""The kernel inside ggml: what it takes, what it declines, and what happens when it cannot serve."""

import ctypes
import json
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from backends.llama.attention import build, check, choice, hook
from backends.llama.attention.operation import Inputs, Operation
from backends.llama.native import library
from backends.protocol import worker_pb2 as pb
from tests.support import llama_source, needs
from tests.support.miniatures import FAMILIES, write_miniature
from tests.support.tiny_models import TOKENS

LETTERS = [token for token, (text, _) in enumerate(TOKENS) if text.isalpha()]


def inputs(slices=2, tokens=3, size=64, cells=1100, **settings):
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((*shape, size), np.float32)
        for shape in ((slices, tokens, 6), *[(cells, 2)] * 2)
    )
    bias = -random.integers(0, 4, (slices, tokens, cells)).astype(np.float32)
    kv_rows = random.integers(-1, cells, (slices, cells), np.int32)
    is_hidden = (random.random(bias.shape) < 0.2) | (kv_rows[:, None] < 0)
    return Inputs(q, k, v, np.where(is_hidden, np.float32("-inf"), bias), kv_rows, **settings)


def computed(case, threads=1):
    with closing(Operation(case)) as operation:
        operation.compute(threads)
        return operation.result()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens": 70, "slices": 1, "size": 80},
        {"k_type": "q8_0", "v_type": "q8_0"},
        {"max_bias": 8},
        {"softcap": 2},
        {"sinks": np.arange(6, dtype=np.float32)},
    ],
    ids=lambda settings: "-".join(settings) or "plain",
)
def test_it_reads_each_input_as_ggml_does(kernel, settings):
    installed, _ = kernel
    case, served = inputs(**settings), installed.served
    ours = computed(case)
    installed.select(None)
    assert ours == pytest.approx(computed(case), abs=0.01 if "k_type" in settings else 0.001)
    assert installed.served == served + 1


def test_the_thread_count_may_change_between_calls_and_changes_no_bit(kernel):
    with closing(Operation(inputs())) as operation:
        results = [operation.compute(threads) or operation.result().tobytes() for threads in (1, 3, 2, 1)]
    assert len(set(results)) == 1


@pytest.mark.parametrize("settings", [{"size": 72}, {"k_type": "q4_0"}, {"v_type": "q4_0"}])
def test_ggml_computes_what_it_declines(kernel, settings):
    installed, _ = kernel
    served, declined = installed.served, installed.declined
    result = computed(inputs(**settings))
    assert (installed.served, installed.declined) == (served, declined + 1)
    installed.select(None)
    assert np.array_equal(result, computed(inputs(**settings)))


def test_a_broken_sequence_spoils_only_its_own_output(kernel):
    case = inputs(slices=1, tokens=2, cells=400)
    mask = np.where(np.arange(400) % 2 == np.arange(2)[:, None], 0, -np.inf).astype(np.float32)[None]
    case = replace(case, mask=mask, kv_rows=np.arange(400, dtype=np.int32)[None])
    case.k[::2], case.v[::2] = np.nan, np.nan
    result = computed(case)
    assert np.isnan(result[0, 0]).all() and np.isfinite(result[0, 1]).all()


def test_models_are_not_offered_the_hook_as_a_place_for_weights(kernel):
    address = library.cpu_function("ggml_backend_dev_get_extra_bufts")
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(library.cpu_device())
    device_of = library.bind("ggml_backend_buft_get_device", ctypes.c_void_p, ctypes.c_void_p)
    for buffer_type in listed:
        if not buffer_type:
            break
        assert device_of(buffer_type)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_replies_as_with_ggml(kernel, load, tmp_path, family):
    path = write_miniature(tmp_path / "model.gguf", family, keys={"attention.sliding_window": 16})
    prompts = [LETTERS * 3, LETTERS[::-1]]
    model = load(path)
    ours = model.together(prompts, logprobs=0)
    status = model.backend.status().cpu_attention
    model = load(path, attention_kernel=False)
    served = kernel[0].served
    for one, other in zip(ours, model.together(prompts, logprobs=0), strict=True):
        one.assert_same_as(other)
    assert kernel[0].served == served
    assert model.backend.status().cpu_attention == pb.CpuAttention(kernel="ggml")
    assert status.kernel == kernel[1]


def test_status_says_when_the_kernel_declines_a_model_or_gets_no_work(kernel, load):
    status = load(cache_type_k="f32", cache_type_v="bf16").backend.status().cpu_attention
    assert status.kernel == "ggml" and "f16 or q8_0" in status.reason
    assert load(flash_attention=False).backend.status().cpu_attention == pb.CpuAttention()


@pytest.fixture
def unchosen():
    """The process forgets that it has checked the kernel."""
    choice.verified.cache_clear()
    yield
    choice.verified.cache_clear()


def test_a_kernel_that_fails_its_check_does_not_serve(kernel, unchosen, load, monkeypatch):
    # No two kernels agree this well.
    monkeypatch.setattr(check, "TOLERANCE", 1e-9)
    model = load()
    served = kernel[0].served
    assert model.ask("Hello").text
    status = model.backend.status().cpu_attention
    assert status.kernel == "ggml" and "off ggml's" in status.reason
    assert kernel[0].served == served


@pytest.mark.parametrize(
    ("name", "words"),
    [(build.library_name(), "does not load"), (f"{build.NAME}-older.so", "not built")],
    ids=["damaged", "stale"],
)
def test_without_a_usable_library_ggml_serves(unchosen, load, tmp_path, monkeypatch, name, words):
    (tmp_path / name).write_text("not a library")
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    monkeypatch.setattr(choice, "install", hook.install.__wrapped__)
    model = load()
    assert model.ask("Hello").text
    status = model.backend.status().cpu_attention
    assert status.kernel == "ggml" and words in status.reason
    assert "-m backends.llama.attention.build" in status.reason


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_failed_build_is_told_and_leaves_nothing(tmp_path, monkeypatch, capsys, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert build.try_build(tmp_path) is None
    assert compiler in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_layouts_are_those_of_the_pinned_ggml():
    needs.COMPILER.claim()
    fields = {
        ("Tensor", "ggml_tensor"): ("type", "ne", "nb", "op", "op_params", "src", "view_src", "data"),
        ("ComputeParams", "ggml_compute_params"): ("ith", "nth", "wdata", "threadpool"),
        ("BufferType", "ggml_backend_buffer_type"): ("context",),
    }
    facts = [
        *(f"ggml_abi::TYPE_{name} == GGML_TYPE_{name}" for name in ("F32", "F16", "Q8_0", "I32")),
        *(f"GGML_OP_{name} == {op}" for name, op in hook._OPS.items()),
        *(
            f"offsetof(ggml_abi::{ours}, {name}) == offsetof({theirs}, {name})"
            for (ours, theirs), names in fields.items()
            for name in names
        ),
    ]
    source = '#include "traits.h"\n#include "ggml_abi.h"\n'
    source += "".join(f"static_assert({fact}, {json.dumps(fact)});\n" for fact in facts)
    ggml = llama_source.ggml()
    folders = (build.SOURCES, ggml / "include", ggml / "src", ggml / "src/ggml-cpu")
    command = ["c++", "-std=c++17", "-fsyntax-only", *(f"-I{each}" for each in folders), "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
