"""On a card whose attention reads the whole KV cache, as with Vulkan and ROCm."""

import pytest

from tests.support.gpus import MIB
from tests.support.miniatures import write_miniature

TOKENS = 700


@pytest.mark.parametrize(
    ("row_lists", "ram", "source"), [(True, "64MiB", "pool"), (False, "64MiB", "ram"), (False, "0", "pool")]
)
def test_a_finished_prompt_leaves_the_card_only_if_it_is_in_the_way_and_has_a_copy(
    serve, cards, tmp_path, row_lists, ram, source
):
    cards.add(8192 * MIB, row_lists=row_lists)
    server = serve(PROMPT_CACHE_RAM=ram, PROMPT_CACHE_DISK=0, **cards.env)
    server.add_model("m", write_miniature(tmp_path / "dense.gguf", "dense"), context_size=4096)

    def ask(word):
        body = {"model": "m", "prompt": " ".join([word] * TOKENS), "max_tokens": 8, "temperature": 0}
        return server.http.post("/v1/completions", json=body).raise_for_status().json()

    first, _, again = ask("apple"), ask("blue"), ask("apple")

    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= TOKENS
    assert again["llamayard"]["cache"]["source"] == source
    assert again["choices"][0]["text"] == first["choices"][0]["text"]
