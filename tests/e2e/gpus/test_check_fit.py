"""`llamayard check --fit` foretells a load, on the machine's card and on a named one of the same size."""

import json

import pytest

from tests.e2e.gpus.checks import reply
from tests.support.gpus import MIB
from tests.support.miniatures import write_miniature


def test_the_printed_plan_is_the_one_that_a_load_follows(serve, cards, tmp_path):
    card = cards.add(545 * MIB)
    server = serve(**cards.env)
    server.add_model("m", write_miniature(tmp_path / "experts.gguf", "experts"))
    own, named = (
        json.loads(server.cli("check", "--fit", "m", "--json", *flags).stdout)
        for flags in ((), ("--gpu", "545MiB"))
    )
    assert card.allocated == 0

    reply(server, "m")

    (worker,) = server.workers("m")
    assert (
        own["context_size"]
        == worker["context_size"]
        == server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    )
    # A build without GPU support learns of the card only from this load, so it asked for a larger cache.
    assert [(each["key"], each["got"]) for each in own["given_up"]] == [
        (each["key"], each["got"]) for each in worker["placement"]["given_up"]
    ]
    assert own["devices"][0]["bytes"] == pytest.approx(card.allocated, rel=0.02)
    assert named["n_cpu_moe"] == own["n_cpu_moe"] == 4
    assert named["context_size"] == pytest.approx(own["context_size"], rel=0.1)
