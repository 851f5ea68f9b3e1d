"""Where models go on simulated GPUs. The bytes must be the cards' own, and the reply the CPU's."""

from tests.e2e.gpus.checks import (
    assert_bytes_are_the_cards_own,
    assert_replies_as_the_cpu,
    devices,
    placement,
)
from tests.support.gpus import MIB
from tests.support.miniatures import write_miniature


def test_a_model_that_fits_is_all_on_one_card(serve, cards, tmp_path):
    card = cards.add(8192 * MIB)
    server = serve(**cards.env)
    server.add_model("m", weights := write_miniature(tmp_path / "dense.gguf", "dense"), context_size=4096)
    assert_replies_as_the_cpu(server, "m", weights)
    assert placement(server, "m")["gpu_layers"] == placement(server, "m")["total_layers"] == 3
    assert devices(server, "m")["RPC0"]["kv_bytes"] >= 4096 * 512
    assert card.allocated > 0
    assert_bytes_are_the_cards_own(server, cards)
