"""The estimate of the cache against what llama.cpp allocates, and against llama-server's cache."""

from contextlib import closing

import pytest

from gateway.catalog import Catalog
from gateway.catalog.weights.gguf import read_facts
from gateway.fleet.memory.estimate import Shape, estimate
from gateway.fleet.memory.fit import MemoryFitter
from gateway.settings import Settings
from tests.support.direct import Direct
from tests.support.headers import REAL_SHAPES, write_header
from tests.support.miniatures import FAMILIES, write_miniature
from tests.support.tiny_models import write_tiny_model

MIB, GIB = 1024**2, 1024**3
SETTINGS = {
    "plain": {"parallel": 4},
    "one sequence": {"parallel": 1, "batch": 128},
    "quantised": {"parallel": 8, "cache_type_k": "q8_0", "cache_type_v": "q4_0"},
    "long drafts": {"parallel": 2, "n_draft": 5},
    "no flash attention": {"parallel": 2, "flash_attention": False},
}


def estimated_and_allocated(path, **settings):
    with closing(Direct(path, context_size=4096, kv_pool=8192, **settings)) as direct:
        allocated = sum(device.kv_bytes for device in direct.loaded.placement.devices)
    return estimate(Shape.of(read_facts(path)), 0, direct.spec).kv_bytes, allocated


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimate_is_what_a_miniature_allocates(tmp_path, family):
    path = write_miniature(tmp_path / "model.gguf", family)
    for name, settings in SETTINGS.items():
        # llama.cpp requires one cache type for latent attention.
        same_type = {"cache_type_v": "q8_0"} if family == "mla" and name == "quantised" else {}
        estimated, allocated = estimated_and_allocated(path, **settings | same_type)
        # A quantised cache also has two small rotation matrices a layer, which the estimate leaves out.
        assert estimated == pytest.approx(allocated, rel=0.1 if name == "quantised" else 0.02), name


def test_the_estimate_counts_a_hybrid_draft_model(tmp_path):
    path = write_miniature(tmp_path / "model.gguf", "hybrid")
    estimated, allocated = estimated_and_allocated(path, draft_model=str(path))
    assert estimated == pytest.approx(allocated, rel=0.02)


@pytest.mark.parametrize("architecture", ["gemma2", "mamba", "rwkv6", "rwkv7"])
def test_the_estimate_is_what_an_older_architecture_allocates(tmp_path, architecture):
    path = write_tiny_model(tmp_path / "model.gguf", architecture)
    estimated, allocated = estimated_and_allocated(path, parallel=32)
    assert estimated == pytest.approx(allocated, rel=0.02)


def test_a_causal_embedding_model_has_one_cache_and_a_chat_model_that_embeds_has_two(tmp_path):
    sizes = []
    for pooling_type in (3, 0):
        path = write_tiny_model(tmp_path / f"{pooling_type}.gguf", pooling_type=pooling_type)
        with closing(Direct(path, context_size=2048, embeddings=True)) as direct:
            sizes.append(sum(device.kv_bytes for device in direct.loaded.placement.devices))
            assert "embeddings" in direct.loaded.abilities
            assert ("chat" in direct.loaded.abilities) == (not pooling_type)
        estimated = estimate(Shape.of(read_facts(path)), 0, direct.spec).kv_bytes
        assert estimated == pytest.approx(sizes[-1], rel=0.02)
    assert sizes[1] == 2 * sizes[0] > 0


# llama-server's default is one pool of the context's size, four sequence ids and batches of 512.
@pytest.mark.parametrize("free_gib", [24, 512])
@pytest.mark.parametrize(
    ("name", "context", "llama_server_mib"),
    [
        ("gemma-4-31b", 32768, 6160),
        ("gemma-4-e4b", 8192, 228),
        ("qwen3.5-9b", 8192, 457),
        ("gpt-oss-20b", 8192, 216),
    ],
)
def test_the_default_cache_is_no_larger_than_llama_servers(
    tmp_path, name, context, llama_server_mib, free_gib
):
    write_header(tmp_path / "m.gguf", *REAL_SHAPES[name])
    fitter = MemoryFitter.of(Catalog(Settings(models_path=tmp_path, context_size=context)).find("m"))
    free = free_gib * GIB
    fitted = fitter.with_larger_pool(fitter.with_larger_context(fitter.minimal(free), free), free)
    assert fitted.spec.llama.context_size == context
    assert 0 < fitted.estimate.kv_bytes <= llama_server_mib * MIB


@pytest.mark.parametrize(
    ("config", "mib"),
    [("", 457), ("parallel: 2", 356.5), ("parallel: 1", 438.75), ("options: [spec_type:draft-mtp]", 1092)],
)
def test_an_mtp_head_takes_more_than_llama_servers_457_mib_only_when_asked_for(tmp_path, config, mib):
    architecture, keys = REAL_SHAPES["qwen3.5-9b"]
    write_header(tmp_path / "w.gguf", architecture, keys | {".block_count": 33, ".nextn_predict_layers": 1})
    (tmp_path / "m.yaml").write_text(f"name: m\nparameters: {{model: w.gguf}}\n{config}\n")
    fitter = MemoryFitter.of(Catalog(Settings(models_path=tmp_path, context_size=8192)).find("m"))
    assert fitter.with_larger_pool(fitter.minimal(24 * GIB), 24 * GIB).estimate.kv_bytes == mib * MIB
