import pytest

from backends.sequences import (
    affordable_parallel,
    default_parallel,
    default_ram_cache_bytes,
    sequence_ids,
    window_cells,
)

KIB, MIB, GIB = 1024, 1024**2, 1024**3


@pytest.mark.parametrize(
    ("context", "full_kib", "window_kib", "window", "state_mib", "llama_server_mib"),
    [
        (32768, 80, 800, 1024, 0, 6160),
        (8192, 16, 40, 512, 0, 228),
        (8192, 32, 0, 0, 50.25, 457),
        (8192, 24, 24, 128, 0, 216),
    ],
    ids=["gemma-4-31b", "gemma-4-e4b", "qwen3.5-9b", "gpt-oss-20b"],
)
def test_the_default_cache_is_llama_servers(
    context, full_kib, window_kib, window, state_mib, llama_server_mib
):
    ids = sequence_ids(default_parallel(window * window_kib * KIB + state_mib * MIB), stateful=True)
    cells_kib = context * full_kib + window_cells(context, window, ids, 512) * window_kib
    assert cells_kib / KIB + ids * state_mib == llama_server_mib


def test_a_dense_model_has_many_ids_and_a_small_ram_cache():
    assert (default_parallel(0), sequence_ids(16, stateful=False)) == (16, 64)
    assert affordable_parallel(16, 0, 8 * GIB, GIB) == 16
    assert default_ram_cache_bytes(0, 4 * GIB) == 256 * MIB


@pytest.mark.parametrize(("memory_gib", "parallel"), [(48, 4), (22, 3), (12, 1), (0, 1)])
def test_costly_ids_follow_the_memory(memory_gib, parallel):
    assert affordable_parallel(4, 800 * MIB, 17 * GIB, memory_gib * GIB) == parallel


def test_the_ram_cache_follows_the_size_of_a_chat():
    assert default_ram_cache_bytes(50 * MIB, 256 * MIB) == 8 * 406 * MIB
    assert default_ram_cache_bytes(800 * MIB, 2560 * MIB) == 8 * GIB
