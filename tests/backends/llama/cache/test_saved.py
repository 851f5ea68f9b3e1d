"""Prefixes that outlive their worker."""

import shutil
import stat

import pytest

from backends.llama.cache import host_cache
from tests.support.server import wait_for
from tests.support.tiny_models import RECURRENT, WINDOWED, write_tiny_lora

LONG = " apple" * 300

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompt-cache"


@pytest.fixture
def run(load, folder):
    """One request to a worker that then stops."""

    def ask(prompt, weights=None, scope="", disk_bytes=1 << 26, **settings):
        model = load(weights, saved_cache={"directory": str(folder), "disk_bytes": disk_bytes}, **settings)
        result = model.ask(prompt, scope=scope, logprobs=0)
        model.close()
        return result

    return ask


@pytest.mark.parametrize("architecture", ["llama", RECURRENT, WINDOWED])
def test_a_prefix_comes_back_from_disk(run, load, tiny, architecture):
    run(LONG + " blue", tiny(architecture))
    back = run(LONG + " red", tiny(architecture))
    assert back.finished.cache.source == "disk"
    assert back.cached >= 294
    back.assert_same_as(load(tiny(architecture)).ask(LONG + " red", logprobs=0))


def test_a_prefix_is_written_with_no_clean_stop_and_only_its_owner_can_read_it(load, folder):
    load(saved_cache={"directory": str(folder), "disk_bytes": 1 << 26}).ask(LONG)
    (file,) = wait_for(lambda: list(folder.glob("*.kv")))
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(file.stat().st_mode)) == (0o700, 0o600)


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: flip(data, 4),
        lambda data: flip(data, 33),
        lambda data: flip(data, 44 + 8 * 200),
        lambda data: flip(data, len(data) // 2),
    ],
    ids=["cut short", "empty", "other version", "header", "a token", "the state"],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(run, folder, damage):
    cold = run(LONG)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    missed = run(LONG)
    assert missed.cached == 0
    missed.assert_same_as(cold)
    assert run(LONG).cached > 299


def test_a_file_removed_under_a_running_worker_is_a_miss(run, load, folder):
    cold = run(LONG)
    model = load(saved_cache={"directory": str(folder), "disk_bytes": 1 << 26})
    shutil.rmtree(folder)
    missed = model.ask(LONG, logprobs=0)
    missed.assert_same_as(cold)
    assert "damaged or has been removed" in missed.finished.cache.reason
    wait_for(lambda: list(folder.glob("*.kv")))


def test_state_is_keyed_by_all_that_it_depends_on(run, tiny, tmp_path):
    run(LONG)
    lora = str(write_tiny_lora(tmp_path / "lora.gguf"))
    for change in (
        {"weights": tiny(seed=1)},
        {"scope": "another key"},
        {"adapters": [{"path": lora, "scale": 1}]},
        {"adapters": [{"path": lora, "scale": 0.5}]},
        {"rope_freq_scale": 0.5},
        {"cache_type_k": "q8_0"},
        {"flash_attention": False},
    ):
        assert run(LONG, **change).cached == 0, change
    assert run(LONG, kv_pool=1024, batch=100).cached > 299


def test_another_models_file_under_this_models_name_is_a_miss(run, tiny, folder):
    run(LONG)
    (ours,) = folder.iterdir()
    run(LONG, tiny(seed=1))
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    assert run(LONG).cached == 0


def test_the_cap_covers_all_models_and_drops_the_oldest(run, tiny, folder):
    cap = 400_000
    for seed in range(4):
        run(LONG, tiny(seed=seed), disk_bytes=cap)
        assert 0 < sum(file.stat().st_size for file in folder.iterdir()) <= cap
    assert run(LONG, tiny(seed=3), disk_bytes=cap).cached > 299
    assert run(LONG, tiny(seed=0), disk_bytes=cap).cached == 0


def test_a_longer_conversation_replaces_its_earlier_file(run, folder):
    first = run(LONG)
    run([*first.finished.tokens, *range(260, 340)])
    assert len(list(folder.iterdir())) == 1


def test_state_too_large_for_ram_still_reaches_the_disk(run, monkeypatch):
    monkeypatch.setattr(host_cache, "MIN_BACKLOG_BYTES", 1000)
    run(LONG)
    assert run(LONG).cached > 299


def test_a_cap_of_zero_writes_nothing(run, folder):
    run(LONG, disk_bytes=0)
    assert not folder.exists()


def test_an_unusable_folder_is_a_warning(load, folder):
    folder.write_text("a file")
    model = load(saved_cache={"directory": str(folder), "disk_bytes": 1 << 26})
    assert "cannot use the disk" in model.loaded.warnings[0]
    assert model.ask(LONG).text


def test_evicted_prefixes_stay_in_ram_within_its_cap(load):
    model = load(context_size=400, kv_pool=512, saved_cache={"ram_bytes": 400_000})
    prompts = [[token] * 300 for token in range(260, 265)]
    for prompt in prompts:
        model.ask(prompt)
    assert model.ask(prompts[3]).finished.cache.source == "ram"
    assert model.ask(prompts[0]).cached == 0
