import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.llama.cache_costs import CacheCosts
from backends.protocol import worker_pb2 as pb
from tests.support.headers import REAL_SHAPES

KIB, MIB = 1024, 1024**2
# At f16, a layer of this shape takes 1 KiB a token.
PLAIN = {".block_count": 12, ".embedding_length": 256, ".attention.head_count": 4}
WINDOW = {".attention.sliding_window": 100}
MAMBA = {".ssm.inner_size": 64, ".ssm.state_size": 13, ".ssm.conv_kernel": 4}


def costs_of(architecture, keys, **llama):
    metadata = {architecture + key: value for key, value in keys.items()}
    return CacheCosts.of(architecture, metadata, pb.LlamaSpec(**llama))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma-4-31b", CacheCosts(80 * KIB, 800 * KIB, 1024)),
        ("gemma-4-e4b", CacheCosts(16 * KIB, 40 * KIB, 512)),
        ("qwen3.5-9b", CacheCosts(32 * KIB, state_bytes=50.25 * MIB)),
        ("gpt-oss-20b", CacheCosts(24 * KIB, 24 * KIB, 128)),
    ],
)
def test_published_models_cost_what_llama_cpp_logs_for_them(name, expected):
    assert costs_of(*REAL_SHAPES[name]) == expected


@pytest.mark.parametrize(
    ("architecture", "keys", "full", "windowed", "window"),
    [
        ("llama", WINDOW, 12, 0, 0),
        ("phi3", WINDOW, 12, 0, 0),
        ("gemma2", {}, 6, 6, 4096),
        ("gemma3", {}, 12, 0, 0),
        ("gemma3", WINDOW, 2, 10, 100),
        ("gemma3", WINDOW | {".attention.sliding_window_pattern": 3}, 4, 8, 100),
        ("gemma3", WINDOW | {".attention.sliding_window_pattern": 0}, 0, 12, 100),
        ("gemma3n", WINDOW | {".block_count": 35}, 4, 16, 100),
        ("cohere2", WINDOW | {".block_count": 5}, 1, 4, 100),
        ("cohere2moe", WINDOW | {".block_count": 5}, 2, 3, 100),
        ("exaone4", WINDOW, 12, 0, 0),
        ("exaone4", {".block_count": 64}, 16, 48, 4096),
        ("llama4", {}, 3, 9, 8192),
        ("llama4", {".attention.sliding_window": 0}, 12, 0, 0),
        ("smallthinker", WINDOW, 3, 9, 4096),
        ("step35", WINDOW | {".attention.sliding_window_pattern": [True] * 11 + [False]}, 1, 11, 100),
        ("nanbeige", {".num_loops": 2}, 24, 0, 0),
    ],
)
def test_layers_with_a_window(architecture, keys, full, windowed, window):
    assert costs_of(architecture, PLAIN | keys) == CacheCosts(full * KIB, windowed * KIB, window)


@pytest.mark.parametrize(
    ("architecture", "keys", "attention", "state_kib"),
    [
        ("mamba", MAMBA | {".attention.head_count": 0}, 0, 12 * 4),
        ("jamba", MAMBA | {".attention.head_count_kv": [0, 0, 4] * 4}, 4, 8 * 4),
        ("falcon-h1", MAMBA, 12, 12 * 4),
        ("qwen3next", MAMBA, 3, 9 * 4),
        ("qwen35", MAMBA | {".attention.recurrent_layers": [True, False] * 6}, 6, 6 * 4),
        (
            "nemotron_h",
            MAMBA | {".attention.head_count_kv": [0, 0, 4] * 4, ".feed_forward_length": [0, 9, 0] * 4},
            4,
            4 * 4,
        ),
        ("lfm2", {".shortconv.l_cache": 3, ".attention.head_count_kv": [0, 4] * 6}, 6, 6 * 2),
        ("kimi-linear", {".kda.head_dim": 64, ".attention.head_count_kv": [0, 4] * 6}, 6, 6 * 73),
        ("minimax-01", {}, 1, 11 * 64),
    ],
)
def test_recurrent_layers(architecture, keys, attention, state_kib):
    assert costs_of(architecture, PLAIN | keys) == CacheCosts(attention * KIB, state_bytes=state_kib * KIB)


def test_an_mtp_head_is_counted_apart():
    costs = costs_of("glm4moe", PLAIN | {".nextn_predict_layers": 1})
    assert costs == CacheCosts(11 * KIB, mtp_token_bytes=KIB)


def test_overrides_of_the_header_count():
    overrides = ["gemma3.attention.sliding_window=int:7", "gemma3.block_count=int:x", "nonsense"]
    assert costs_of("gemma3", PLAIN | WINDOW, overrides=overrides) == CacheCosts(2 * KIB, 10 * KIB, 7)


@given(st.sampled_from(list(REAL_SHAPES.values())), st.data())
@pytest.mark.slow
def test_a_damaged_header_has_costs(shape, data):
    architecture, keys = shape
    scalars = st.one_of(st.integers(), st.floats(), st.text(max_size=2))
    values = scalars | st.lists(scalars, max_size=3)
    damage = data.draw(st.dictionaries(st.sampled_from(list(keys)), values, max_size=3))
    assert costs_of(architecture, keys | damage).total_bytes(1, 1, 1) >= 0
