"""Where models go on simulated GPUs. The bytes must be the cards' own, and the reply the CPU's."""

import pytest

from backends.llama.fit import MARGIN_BYTES
from tests.e2e.gpus.checks import (
    assert_bytes_are_the_cards_own,
    assert_replies_as_the_cpu,
    devices,
    placement,
    reply,
)
from tests.support.gpus import MIB
from tests.support.miniatures import EXPERTS, write_miniature
from tests.support.server import wait_for
from tests.support.tiny_models import INNER, WIDTH

GIB = 1024 * MIB
# With full batches, a miniature's compute buffers would dwarf its layers.
SMALL_BATCH = {"parameters": {"batch": 64}}


@pytest.fixture
def miniature(tmp_path):
    return lambda family: write_miniature(tmp_path / f"{family}.gguf", family)


def bytes_needed(server, model, cards):
    """What the model takes of cards with room to spare. It is unloaded afterwards."""
    reply(server, model)
    needed = sum(card.allocated for card in cards)
    server.http.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()
    wait_for(lambda: not server.workers() and not any(card.allocated for card in cards))
    return needed


def layers(server, model):
    return {name: device["layers"] for name, device in devices(server, model).items() if device["layers"]}


def given_up(server, model):
    return [each["key"] for each in placement(server, model)["given_up"]]


@pytest.mark.parametrize(("family", "count"), [("dense", 3), ("shared_kv", 10), ("hybrid", 5)])
def test_a_model_that_fits_is_all_on_one_card(serve, cards, miniature, family, count):
    card = cards.add(8 * GIB)
    server = serve(**cards.env)
    server.add_model("m", weights := miniature(family), context_size=4096)

    assert_replies_as_the_cpu(server, "m", weights)

    assert layers(server, "m") == {"RPC0": count}
    assert placement(server, "m")["gpu_layers"] == placement(server, "m")["total_layers"]
    assert given_up(server, "m") == []
    assert card.allocated > devices(server, "m")["RPC0"]["kv_bytes"] >= 4096 * 256
    assert_bytes_are_the_cards_own(server, cards)


def test_a_model_that_neither_card_can_hold_is_split_by_their_free_memory(serve, cards, miniature):
    small, large = cards.add(8 * GIB, taken=8 * GIB), cards.add(24 * GIB)
    server = serve(**cards.env)
    weights = miniature("experts")
    server.add_model("m", weights, context_size=512, kv_pool=512, n_cpu_moe=0, **SMALL_BATCH)
    needed = bytes_needed(server, "m", cards)
    small.leave(MARGIN_BYTES + 0.5 * needed)
    large.leave(MARGIN_BYTES + 0.95 * needed)

    assert_replies_as_the_cpu(server, "m", weights)

    split = layers(server, "m")
    assert split.keys() == {"RPC0", "RPC1"}
    assert split["RPC0"] < split["RPC1"]
    assert small.allocated <= 0.5 * needed
    assert large.allocated <= 0.95 * needed
    assert_bytes_are_the_cards_own(server, cards)


def test_a_full_first_card_is_left_alone(serve, cards, miniature):
    full, _ = cards.add(24 * GIB, taken=24 * GIB - 400 * MIB), cards.add(24 * GIB, taken=GIB)
    server = serve(**cards.env)
    server.add_model("m", weights := miniature("hybrid"), context_size=4096)

    assert_replies_as_the_cpu(server, "m", weights)

    assert layers(server, "m") == {"RPC1": 5}
    assert full.allocated == 0
    assert_bytes_are_the_cards_own(server, cards)


def test_experts_go_to_ram_before_layers_do(serve, cards, miniature):
    card = cards.add(8 * GIB)
    server = serve(**cards.env)
    server.add_model("m", weights := miniature("experts"), context_size=2048, kv_pool=2048, **SMALL_BATCH)
    one_layers_experts = 3 * EXPERTS * INNER * WIDTH * 4
    room = bytes_needed(server, "m", cards) - 1.5 * one_layers_experts
    card.leave(MARGIN_BYTES + room)

    assert_replies_as_the_cpu(server, "m", weights)

    assert layers(server, "m") == {"RPC0": 5}
    assert given_up(server, "m") == ["n_cpu_moe"]
    assert placement(server, "m")["n_cpu_moe"] == 2
    assert devices(server, "m")["CPU"]["weights_bytes"] > 2 * one_layers_experts
    assert card.allocated <= room
    assert_bytes_are_the_cards_own(server, cards)


def test_an_unset_context_shrinks_to_keep_every_layer_on_the_card(serve, cards, miniature):
    room = 12 * MIB
    card = cards.add(MARGIN_BYTES + room)
    server = serve(**cards.env)
    server.add_model("m", weights := miniature("dense"), **SMALL_BATCH)

    assert_replies_as_the_cpu(server, "m", weights)

    (worker,) = server.workers("m")
    assert layers(server, "m") == {"RPC0": 3}
    assert 8192 < worker["context_size"] < 32768
    assert "context_size" in given_up(server, "m")
    assert 0.9 * room < card.allocated <= room
    assert_bytes_are_the_cards_own(server, cards)
    assert f"the context is {worker['context_size']} tokens" in server.cli("ps").stdout


def test_layers_leave_the_card_when_the_context_is_set(serve, cards, miniature):
    card = cards.add(8 * GIB)
    server = serve(**cards.env)
    server.add_model("m", weights := miniature("window"), context_size=2048, kv_pool=2048, **SMALL_BATCH)
    room = 0.6 * bytes_needed(server, "m", cards)
    card.leave(MARGIN_BYTES + room)

    assert_replies_as_the_cpu(server, "m", weights)

    assert layers(server, "m").keys() == {"RPC0", "CPU"}
    assert given_up(server, "m") == ["gpu_layers"]
    assert card.allocated <= room
    assert_bytes_are_the_cards_own(server, cards)


def test_an_idle_model_is_evicted_when_the_next_needs_its_gpu_memory(serve, cards, miniature):
    # Each model takes 57 MiB, so the card is just too small for three.
    cards.add(MARGIN_BYTES + 163 * MIB)
    server = serve(**cards.env)
    weights = miniature("dense")
    for name in ("old", "recent", "new"):
        server.add_model(name, weights, context_size=65536, kv_pool=65536, **SMALL_BATCH)
    reply(server, "old")
    reply(server, "recent")
    assert layers(server, "old") == layers(server, "recent") == {"RPC0": 3}
    assert_bytes_are_the_cards_own(server, cards)

    assert_replies_as_the_cpu(server, "new", weights)

    assert {worker["model"] for worker in server.workers()} == {"recent", "new", "new-cpu"}
    assert layers(server, "new") == {"RPC0": 3}
    assert_bytes_are_the_cards_own(server, cards)
