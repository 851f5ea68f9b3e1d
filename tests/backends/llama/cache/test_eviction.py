"""A flood by one key leaves another key's prefix alone, in each tier."""

import os

import numpy as np
import pytest

from backends.llama.cache import disk
from backends.llama.cache.disk import Disk, Entry, Saved
from backends.llama.cache.eviction import eviction_order
from backends.llama.engine.adapters import cache_scope
from backends.llama.tokens import pack
from tests.support.tiny_models import RECURRENT, WINDOWED

PREFIX = [259] * 100


@pytest.mark.parametrize(
    ("entries", "order"),
    [
        ("a1 a9 a2", "a1 a9 a2"),
        ("a3 b2 b2 b1", "b2 a3 b2 b1"),
        ("b2 a2", "b2 a2"),
    ],
)
def test_the_key_that_holds_the_most_loses_its_oldest(entries, order):
    assert list(eviction_order(entries.split(), lambda e: e[0], lambda e: int(e[1]))) == order.split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings", "length", "source"),
    [
        pytest.param("llama", {"kv_pool": 512}, 150, "pool", id="cells"),
        pytest.param("llama", {"kv_pool": 2048}, 3, "pool", id="sequence ids"),
        pytest.param("llama", {"flash_attention": False}, 150, "pool", id="dense attention"),
        pytest.param(RECURRENT, {}, 150, "pool", id="recurrent"),
        pytest.param(WINDOWED, {}, 150, "pool", id="window"),
        pytest.param("llama", {"kv_pool": 256, "saved_cache": {"ram_bytes": 400_000}}, 240, "ram", id="ram"),
    ],
)
@pytest.mark.parametrize("flooder", ["bob", "alice"])
def test_only_its_own_keys_flood_evicts_a_prefix(load, tiny, architecture, settings, length, source, flooder):
    model = load(tiny(architecture), context_size=256, **settings)
    model.ask(PREFIX, scope="alice", max_tokens=1)
    for token in range(260, 320 if length == 3 else 272):
        model.ask([token] * length, scope=flooder, max_tokens=1)
    back = model.ask([*PREFIX, 258], scope="alice", max_tokens=1)
    assert (back.finished.cache.source, back.cached) == ((source, 100) if flooder == "bob" else ("none", 0))


def write(folder, scope, number, size=1000):
    """Each file is another model's, and is written by a worker that has just started."""
    entry = Entry(scope, pack([number]), 0, size)
    path = Disk(folder, bytes([number]) * 16, 6000).write(entry, Saved(np.zeros(size, np.uint8)), int)
    if path:
        os.utime(path, (number + 1, number + 1))
    return path


@pytest.mark.parametrize(("max_files", "kept"), [(100, 3), (4, 2)])
def test_a_flood_of_files_under_many_adapter_scales_is_one_keys(tmp_path, monkeypatch, max_files, kept):
    monkeypatch.setattr(disk, "MAX_FILES", max_files)
    ours = [write(tmp_path, "alice", number) for number in range(2)]
    theirs = [write(tmp_path, cache_scope("bob", (number,)), number) for number in range(2, 12)]
    assert set(tmp_path.iterdir()) == {*ours, *theirs[-kept:]}


def test_a_file_too_large_for_its_keys_share_displaces_nothing(tmp_path):
    files = {write(tmp_path, "alice", 0), write(tmp_path, "bob", 1)}
    assert write(tmp_path, "bob", 2, size=5500) is None
    assert set(tmp_path.iterdir()) == files
