from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.protocol import worker_pb2 as pb
from gateway.catalog.weights.gguf import GgufFacts
from gateway.fleet.memory.estimate import Shape, estimate
from gateway.fleet.memory.fit import MIN_CONTEXT, MemoryFitter

GIB = 1024**3
LLAMA_8B = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}
LLAMA_8B |= {"attention.head_count": 32, "attention.head_count_kv": 8}


def shape(keys=LLAMA_8B, architecture="llama"):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return Shape.of(
        GgufFacts(architecture, metadata, 128_256, parameter_count=0, tensor_bytes=0, file_type="")
    )


def spec(**llama):
    return pb.ModelSpec(parallel=8, llama=pb.LlamaSpec(**llama))


@pytest.mark.parametrize(
    ("keys", "settings", "share"),
    [
        ({}, {}, 1),
        ({}, {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, 17 / 32),
        ({}, {"kv_pool": 16384}, 2),
        ({"attention.head_count_kv": [8, 0] * 16}, {}, 0.5),
        ({"attention.key_length": 256, "attention.value_length": 256}, {}, 2),
        ({"attention.causal": False}, {}, 0),
    ],
)
def test_the_kv_cache_of_8192_tokens_of_an_8b_llama_is_one_gib(keys, settings, share):
    assert estimate(shape(LLAMA_8B | keys), 0, spec(context_size=8192, **settings)).kv_bytes == share * GIB


@pytest.mark.parametrize("architecture", ["nomic-bert", "t5encoder", "gemma-embedding"])
def test_an_encoder_has_no_kv_cache(architecture):
    assert estimate(shape(architecture=architecture), 0, spec(context_size=8192)).kv_bytes == 0


@pytest.mark.parametrize(("file_type", "mmap", "extra_mib"), [(2, True, 24), (2, False, 0), (7, True, 0)])
def test_mapped_weights_that_are_repacked_take_more(file_type, mmap, extra_mib):
    plain, settings = shape(), spec(context_size=512, mmap=mmap)
    typed = replace(plain, metadata={**plain.metadata, "general.file_type": file_type})
    extra = estimate(typed, GIB, settings).total_bytes - estimate(plain, GIB, settings).total_bytes
    assert extra == extra_mib * 2**20


@given(st.dictionaries(st.sampled_from(list(LLAMA_8B)), st.one_of(st.integers(), st.floats(), st.text())))
@pytest.mark.slow
def test_any_header_gives_an_estimate(damage):
    assert estimate(shape(LLAMA_8B | damage), GIB, spec(context_size=4096)).total_bytes > GIB


@pytest.mark.parametrize(("capacity_gib", "context"), [(64, 131072), (8, 8192), (1, MIN_CONTEXT)])
def test_a_default_context_shrinks_to_fit(capacity_gib, context):
    fitter = MemoryFitter(spec(context_size=131072), shape(), 5 * GIB, context_is_default=True)
    assert fitter.minimal(capacity_gib * GIB).spec.llama.context_size == context


def test_what_the_config_chose_stays():
    fitter = MemoryFitter(
        spec(context_size=131072, kv_pool=131072), shape(), 5 * GIB, context_is_default=False
    )
    assert fitter.with_larger_pool(fitter.minimal(GIB), 500 * GIB).spec == fitter.spec


@given(st.integers(0, 64 * GIB), st.integers(1, 40_000))
def test_a_wider_pool_holds_one_context_and_fits_if_that_did(free_bytes, context):
    fitter = MemoryFitter(spec(context_size=context), shape(), 5 * GIB, context_is_default=False)
    minimal = fitter.minimal(free_bytes)
    enlarged = fitter.with_larger_pool(minimal, free_bytes)
    assert enlarged.spec.llama.kv_pool >= context
    assert enlarged.estimate.total_bytes <= max(free_bytes, minimal.estimate.total_bytes)


def default_fitter(trained, **llama):
    start = spec(context_size=min(trained, 32768), **llama)
    return MemoryFitter(start, shape(), 5 * GIB, context_is_default=True, max_context=trained)


@pytest.mark.parametrize(
    ("trained", "free_gib", "context"),
    [
        (131072, 8, 12288),
        (131072, 12, 32768),
        (131072, 32, 61440),
        (131072, 128, 131072),
        (40960 + 7, 128, 40960 + 7),
        (2048, 128, 2048),
    ],
)
def test_the_default_context_takes_a_quarter_of_the_free_memory(trained, free_gib, context):
    fitter = default_fitter(trained)
    fitted = fitter.with_larger_context(fitter.minimal(free_gib * GIB), free_gib * GIB)
    assert fitted.spec.llama.context_size == context


@given(st.integers(0, 256 * GIB), st.integers(0, 64 * GIB), st.integers(1, 2**20))
def test_growth_stays_within_the_trained_length_and_the_free_memory(free_bytes, freeing_bytes, trained):
    fitter = default_fitter(trained)
    minimal = fitter.minimal(free_bytes + freeing_bytes)
    fitted = fitter.with_larger_pool(
        fitter.with_larger_context(minimal, free_bytes, freeing_bytes), free_bytes
    )
    assert minimal.spec.llama.context_size <= fitted.spec.llama.context_size <= trained
    assert fitted.estimate.total_bytes <= max(free_bytes, minimal.estimate.total_bytes)
    assert fitted.estimate.kv_bytes <= max((free_bytes + freeing_bytes) / 4, minimal.estimate.kv_bytes)


def test_a_costly_window_lowers_a_default_parallel_and_keeps_the_pool_at_one_context():
    windowed = shape(LLAMA_8B | {"attention.sliding_window": 4096}, "gemma2")
    fitter = MemoryFitter(spec(context_size=8192), windowed, 4 * GIB, context_is_default=False)
    assert fitter.with_affordable_parallel(5 * GIB).spec.parallel == 8
    # A window takes 256 MiB.
    assert replace(fitter, parallel_is_default=True).with_affordable_parallel(5 * GIB).spec.parallel == 2
    assert fitter.with_larger_pool(fitter.minimal(64 * GIB), 64 * GIB).spec.llama.kv_pool == 0
