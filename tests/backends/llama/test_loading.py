"""Every key of a model reaches llama.cpp, and what is reported was measured."""

from pathlib import Path

import pytest

from backends.errors import WorkerError
from backends.llama import offload, placement
from backends.llama.loader import shape_for
from backends.llama.native import dry_run
from backends.llama.native.context import Context, Shape, reads_own_cells
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb
from tests.support.tiny_models import LAYERS, write_tiny_lora, write_tiny_model

YARN = {"rope_scaling": "yarn", "rope_freq_scale": 0.25}


def scores(model):
    result = model.ask(list(range(260, 350)), echo=True, logprobs=0, max_tokens=0)
    return [entry.logprob for entry in result.logprobs]


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"rope_freq_base": 500}),
        ({}, {"rope_freq_scale": 0.5}),
        ({"rope_freq_scale": 0.25}, {"rope_scaling": "yarn"}),
        ({"rope_freq_scale": 0.25}, {"rope_scaling": "none"}),
        (YARN, {"yarn_ext_factor": 0.2}),
        (YARN | {"yarn_ext_factor": 0}, {"yarn_attn_factor": 2}),
        (YARN, {"yarn_beta_fast": 2}),
        (YARN, {"yarn_beta_slow": 16}),
        ({}, {"cache_type_k": "q4_0"}),
        ({}, {"cache_type_v": "q4_0"}),
        ({}, {"overrides": ["llama.rope.freq_base=float:50"]}),
    ],
)
def test_a_key_changes_what_the_model_computes(load, base, change):
    assert scores(load(**base | change)) != pytest.approx(scores(load(**base)), abs=0.02)


def test_an_attention_factor_that_llama_cpp_overrules_is_reported(load):
    assert "yarn_attn_factor is ignored" in load(**YARN, yarn_attn_factor=2).loaded.warnings[0]


def test_an_adapter_applies_by_its_scale(load, tmp_path):
    lora, plain = str(write_tiny_lora(tmp_path / "lora.gguf")), pytest.approx(scores(load()), abs=0.02)
    assert scores(load(adapters=[{"path": lora, "scale": 1}])) != plain
    assert scores(load(adapters=[{"path": lora, "scale": 0}])) == plain


def test_a_quantised_v_cache_without_flash_attention_is_refused_with_a_remedy(load):
    with pytest.raises(WorkerError, match="flash_attention"):
        load(cache_type_v="q8_0", flash_attention=False)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize("mmap", [True, False])
def test_mmap(load, tmp_path, mmap):
    weights = write_tiny_model(tmp_path / "own.gguf")
    load(weights, mmap=mmap)
    assert (str(weights) in Path("/proc/self/maps").read_text()) == mmap


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_mlock_locks_or_says_that_it_could_not(load):
    def locked():
        return next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmLck" in line)

    before, model = locked(), load(mlock=True)
    assert locked() != before or "mmlock" in model.loaded.warnings[0]


def test_the_report_is_measured(load, tiny):
    model = load(context_size=100, kv_pool=1000, batch=4096, parallel=1000)
    loaded = model.loaded
    assert (loaded.context_size, loaded.kv_pool, loaded.batch, loaded.parallel) == (100, 1024, 1000, 256)
    (cpu,) = loaded.placement.devices
    assert (cpu.name, cpu.layers, cpu.kv_bytes) == ("CPU", LAYERS + 1, 1024 * 512)
    assert cpu.weights_bytes == pytest.approx(tiny().stat().st_size, rel=0.1)
    assert list(dict.fromkeys(model.phases)) == ["devices", "weights", "context", "warming up"]


def test_a_dry_run_predicts_the_allocation(load, tiny):
    spec = pb.ModelSpec(parallel=4, llama={"context_size": 512, "kv_pool": 16384})
    needed = dry_run.bytes_needed(str(tiny()), spec, 0, lambda recurrent: shape_for(spec, recurrent))
    (cpu,) = load(kv_pool=16384).loaded.placement.devices
    assert needed.total() == pytest.approx(cpu.weights_bytes + cpu.kv_bytes + cpu.compute_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("library", "has_driver", "cause"),
    [
        ("cpu", True, "no GPU support in this build"),
        ("cuda", False, "no driver"),
        ("cuda", True, "no visible device"),
    ],
)
def test_the_absence_of_a_gpu_is_explained(tmp_path, monkeypatch, library, has_driver, cause):
    (tmp_path / f"libggml-{library}.so").touch()
    monkeypatch.setattr(offload, "_loads", lambda _: has_driver)
    assert offload.why_no_gpu(tmp_path)[0].startswith(cause)


def test_placement_follows_the_buffers_and_not_the_line_that_repeats_the_setting():
    weights = [
        "load_tensors: layer   0 assigned to device CPU, is_swa = 0\n",
        "load_tensors: layer   1 assigned to device CUDA0, is_swa = 0\n",
        "load_tensors: offloaded 70/2 layers to GPU\n",
        "load_tensors:   CPU_Mapped model buffer size =     1.00 MiB\n",
        "load_tensors:        CUDA0 model buffer size =     2.00 MiB\n",
    ]
    context = [
        "llama_kv_cache: CUDA0 KV buffer size = 3.00 MiB\n",
        "x:  CUDA_Host compute buffer size = 4.00 MiB\n",
    ]
    measured = placement.measure(weights, context, {"CUDA0": "CUDA0", "CUDA1": "CUDA1"}, "")
    assert (measured.gpu_layers, measured.total_layers) == (1, 2)
    assert list(measured.devices) == [
        pb.Device(name="CUDA0", layers=1, weights_bytes=2 << 20, kv_bytes=3 << 20),
        pb.Device(name="CPU", layers=1, weights_bytes=1 << 20, compute_bytes=4 << 20),
    ]


@pytest.mark.parametrize(
    ("device", "types", "reads_own"),
    [
        ("CUDA0", {}, True),
        ("CUDA0", {"cache_type_k": "q8_0"}, False),
        ("CUDA0", {"cache_type_v": "q4_0"}, False),
        ("MTL0", {"cache_type_k": "q8_0"}, True),
        ("CPU", {"cache_type_k": "q8_0"}, True),
    ],
)
def test_cuda_reads_the_whole_of_a_quantised_cache(tiny, device, types, reads_own):
    spec = pb.ModelSpec(llama=types)
    model = Model(str(tiny()), spec)
    context = Context(model, spec, Shape(1024, 64, 2, 2))
    log = "".join(context.log).replace("CPU KV buffer", f"{device} KV buffer")
    context.close()
    model.close()
    assert reads_own_cells(log) == reads_own
