"""Checkpoints and short windows on real llama.cpp memory, against runs that have no cache."""

import random

import numpy as np
import pytest

from backends.llama.cache.checkpoints import Checkpoint, appended, thinned
from backends.llama.costs import StepCosts
from backends.llama.engine.user_turns import find_user_turns
from backends.protocol import worker_pb2 as pb
from tests.support.direct import NO_SHORTCUTS, Pending
from tests.support.miniatures import write_miniature
from tests.support.server import wait_for

WINDOW = 64
FAMILIES = ["hybrid", "window"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniatures")
    keys = {"hybrid": {}, "window": {"attention.sliding_window": WINDOW}}
    return {name: write_miniature(folder / f"{name}.gguf", name, keys=keys[name]) for name in FAMILIES}


@pytest.fixture(autouse=True)
def restoring_beats_computing(monkeypatch):
    monkeypatch.setattr(StepCosts, "prompt_seconds", lambda _, tokens, depth: tokens / 100)


def words(count, seed):
    """About one token for each word."""
    return " ".join(random.Random(seed).choices(["apple", "red", "blue", "the"], k=count))


def chat(model, *texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "parts": [{"text": text}]} for role, text in zip(roles, texts, strict=False)]
    job = pb.Generate(
        chat={"messages": messages}, sampling={"temperature": 0, "max_tokens": 6}, top_logprobs=0
    )
    pending = Pending(pb.Request(generate=job))
    model.backend.submit(pending.call)
    return pending.result()


def at(*lengths, is_lasting=True):
    return tuple(Checkpoint(length, np.zeros(10, np.uint8), is_lasting) for length in lengths)


@pytest.mark.parametrize(
    ("cap_bytes", "kept"),
    [(40, [900, 950, 1400, 1407]), (30, [900, 950, 1400]), (20, [900, 1400]), (0, [900])],
)
def test_thinning_drops_the_checkpoints_that_save_least(cap_bytes, kept):
    assert [each.length for each in thinned(at(900, 950, 1400, 1407), cap_bytes)] == kept


def test_a_tool_loop_keeps_only_its_newest_checkpoints():
    checkpoints = at(100)
    for newest in at(200, 207, 300, 307, is_lasting=False):
        checkpoints = appended(checkpoints, newest)
    assert [each.length for each in checkpoints] == [100, 300, 307]


def test_user_turns_are_found_in_order_and_as_whole_words():
    pieces = [
        b"Hi",
        b"<tools>",
        b"Hi",
        b"story",
        b"<u>",
        b"Hi",
        b"<a>",
        b"Hi",
        b"<u>",
        b" go",
        b" on",
        b"<a>",
    ]
    said = [("system", "Hi"), ("user", "Hi"), ("assistant", "Hi"), ("user", "gone"), ("user", " go on\n")]
    messages = [pb.Message(role=role, parts=[pb.Part(text=text)]) for role, text in said]
    assert find_user_turns(messages, range(len(pieces)), pieces.__getitem__) == [range(5, 6), range(9, 11)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("source", ["pool", "ram", "disk"])
def test_a_reply_from_a_checkpoint_is_that_of_a_cold_run(load, miniatures, tmp_path, family, source):
    tiers = {
        "pool": {},
        "ram": {"ram_bytes": 1 << 26},
        "disk": {"directory": str(tmp_path), "disk_bytes": 1 << 26},
    }
    settings = {"context_size": 1024, "batch": 64, "parallel": 1, "saved_cache": tiers[source]}
    model, cold = (
        load(miniatures[family], **settings),
        load(miniatures[family], context_size=1024, **NO_SHORTCUTS),
    )
    history = (words(200, 0), words(150, 1), words(150, 2))
    # An edit of the last question, and then another chat under the same system prompt.
    for texts, least in (((*history, f"Hi {words(20, 4)}"), 500), ((history[0], f"Hi {words(20, 5)}"), 200)):
        chat(model, *history, words(300, 3))
        if source == "ram":
            model.ask(" Hi" * 10)
        elif source == "disk":
            model.close()
            model = load(miniatures[family], **settings)
        result = chat(model, *texts)
        result.assert_same_as(chat(cold, *texts), tolerance=0.02)
        assert (result.finished.cache.source, result.cached) == (source, result.finished.cache.diverged_at)
        assert result.cached > least


@pytest.mark.parametrize("family", FAMILIES)
def test_a_growing_chat_has_one_saved_copy(load, miniatures, tmp_path, family):
    tiers = {"directory": str(tmp_path), "ram_bytes": 1 << 26, "disk_bytes": 1 << 26}
    model, texts = load(miniatures[family], context_size=1024, saved_cache=tiers), [words(100, 0)]
    for turn in range(1, 5):
        # The client sends back another answer than the model's, as when a template drops the thinking.
        result = chat(model, *texts, words(60, turn))
        assert result.finished.prompt_tokens - result.cached < (250 if turn == 1 else 120)
        texts += [words(60, turn), words(20, -turn)]
        wait_for(lambda: not model.backend.status().busy)
    model.close()
    assert len(list(tmp_path.glob("*.kv"))) == 1


@pytest.mark.parametrize("family", FAMILIES)
# With 4 ids the window layers hold a window for each. With 16, they are no larger than the pool, and fill up.
@pytest.mark.parametrize(("parallel", "pool", "seed"), [(4, 1024, 0), (16, 512, 1), (1, 512, 2)])
def test_no_request_in_a_storm_fails_for_room(load, miniatures, tmp_path, family, parallel, pool, seed):
    tiers = {"directory": str(tmp_path), "ram_bytes": 4 << 20, "disk_bytes": 8 << 20}
    model = load(miniatures[family], parallel=parallel, kv_pool=pool, batch=64, saved_cache=tiers)
    cold, chance = load(miniatures[family], **NO_SHORTCUTS), random.Random(seed)
    stems = [chance.choices(range(260, 350), k=400) for _ in range(2)]
    for _ in range(3):
        requests = []
        for _ in range(10):
            prompt = [*chance.choice(stems)[: chance.choice([70, 300, chance.randrange(400)])], 260]
            settings = chance.choice([{"n": 5, "max_tokens": 30}, {"max_tokens": 110}, {"max_tokens": 1}])
            pending = model.start(
                prompt, temperature=1, seed=len(requests), ignore_eos=True, logprobs=0, **settings
            )
            requests.append((pending, len(prompt), settings))
        for pending, length, settings in requests:
            if chance.random() < 0.2:
                pending.call.cancel()
                continue
            result = pending.result()
            assert result.finished.completion_tokens == settings["max_tokens"] * settings.get("n", 1)
            expected = cold.ask(list(result.finished.tokens), max_tokens=0, echo=True, logprobs=0).logprobs[
                length:
            ]
            ours, theirs = ([entry.logprob for entry in entries] for entries in (result.logprobs, expected))
            assert ours == pytest.approx(theirs, abs=0.05)
    # Sequences that grow together outgrow the pool, and resume after they have been preempted.
    results = model.together([[300 + index] * 20 for index in range(4)], max_tokens=300, ignore_eos=True)
    assert [result.finished.completion_tokens for result in results] == [300] * 4
    assert model.counter("parked") > 0 or parallel == 1


def test_an_evicted_chat_is_saved_again_if_its_file_has_gone(load, miniatures, tmp_path):
    settings = {"parallel": 1, "saved_cache": {"directory": str(tmp_path), "disk_bytes": 1 << 26}}
    chat(model := load(miniatures["hybrid"], **settings), words(100, 0), "Hi")
    model.close()
    first = chat(model := load(miniatures["hybrid"], **settings), words(100, 0), "Hi")
    assert first.finished.cache.source == "disk"
    wait_for(lambda: not model.backend.status().busy)
    for file in tmp_path.glob("*.kv"):
        file.unlink()
    model.ask(" Hi" * 10)
    assert chat(model, words(100, 0), "Hi").cached == first.finished.prompt_tokens - 1


def test_window_layers_get_a_window_for_each_request(load, tmp_path):
    model = load(write_miniature(tmp_path / "window.gguf", "window"), context_size=32768, kv_pool=32768)
    (device,) = model.loaded.placement.devices
    assert device.kv_bytes == pytest.approx(256 * (32768 + 5 * (4 * 1024 + 512)), rel=0.01)
