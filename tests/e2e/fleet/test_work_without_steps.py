"""The stall watchdog, on a real worker whose requests need no step of its engine."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.tiny_models import write_tiny_model

STALL_S = 2


def test_a_worker_that_only_counts_tokens_is_left_alive(serve, tmp_path):
    server = serve(STALL_TIMEOUT=f"{STALL_S}s")
    server.add_model("tiny", write_tiny_model(tmp_path / "tiny.gguf", "llama"))
    assert server.chat("tiny", max_tokens=1).status_code == 200
    (before,) = server.workers("tiny")
    until = time.monotonic() + 2 * STALL_S

    def count_tokens(_):
        statuses = set()
        while time.monotonic() < until:
            body = {"model": "tiny", "content": " apple" * 20_000}
            statuses.add(server.http.post("/v1/tokenize", json=body).status_code)
        return statuses

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(count_tokens, range(4))) == [{200}] * 4
    assert [worker["pid"] for worker in server.workers("tiny")] == [before["pid"]]
