"""An MTP head follows its model onto a simulated GPU."""

from tests.e2e.gpus.checks import assert_bytes_are_the_cards_own, devices, reply
from tests.support.gpus import MIB
from tests.support.miniatures import make_predictable, write_miniature


def test_a_head_on_a_card_is_counted_and_changes_no_token(serve, cards, tmp_path):
    cards.add(8192 * MIB)
    server = serve(**cards.env)
    weights = make_predictable(write_miniature(tmp_path / "mtp.gguf", "mtp"))
    settings = {"context_size": 1024, "kv_pool": 1024, "parallel": 4}
    server.add_model("head", weights, options=["spec_type:draft-mtp"], **settings)
    server.add_model("plain", weights, gpu_layers=0, options=["spec_type:none"], **settings)
    assert reply(server, "head")[0] == reply(server, "plain")[0]
    assert_bytes_are_the_cards_own(server, cards)
    # Three snapshots of each state, and the cache of the head's layer.
    assert devices(server, "head")["RPC0"]["kv_bytes"] > 3 * devices(server, "plain")["CPU"]["kv_bytes"]
