import pytest

from tests.e2e.gpus.checks import assert_bytes_are_the_cards_own, assert_replies_as_the_cpu, devices, reply
from tests.support.gpus import MIB
from tests.support.miniatures import write_miniature
from tests.support.supervision import Stream, error_of, report_named_in


@pytest.fixture
def weights(tmp_path):
    return write_miniature(tmp_path / "dense.gguf", "dense")


def test_a_card_that_vanishes_ends_the_reply_and_the_next_uses_the_other_card(serve, cards, weights):
    lost, _ = cards.add(8192 * MIB), cards.add(8192 * MIB)
    server = serve(**cards.env)
    server.add_model("m", weights, context_size=65536)
    stream = Stream(server, "m", temperature=0, ignore_eos=True)
    stream.read_text()
    assert devices(server, "m")["RPC0"]["layers"]
    assert_bytes_are_the_cards_own(server, cards)

    lost.vanish()

    error = stream.ending()
    assert error["code"] == "worker_crashed"
    assert "the GPU stopped answering" in error["message"]
    assert report_named_in(server, error)["diagnosis"] == "gpu_lost"
    assert_replies_as_the_cpu(server, "m", weights)
    # The card that is left has become the first.
    assert devices(server, "m")["RPC0"]["layers"] == 3
    assert_bytes_are_the_cards_own(server, cards[1:])


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"])
def test_a_gpu_that_refuses_all_work_after_an_error_costs_one_request(serve, cards, weights, path):
    card = cards.add(8192 * MIB)
    server = serve(**cards.env)
    server.add_model("m", weights, context_size=512, embeddings=True)
    before, _ = reply(server, "m")
    body = {"model": "m", "prompt": "blue", "input": "blue", "max_tokens": 1}

    card.fail()

    error = error_of(server.http.post(path, json=body), 502, "worker_crashed")
    assert report_named_in(server, error)["diagnosis"] == "compute_failed"
    assert server.http.post(path, json=body).status_code == 200
    assert reply(server, "m")[0] == before
    assert_bytes_are_the_cards_own(server, cards)
