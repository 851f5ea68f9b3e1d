"""Send each of the largest requests once, and read the loop's lag from the gateway's metrics."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from benchmarks.harness import Llamayard
from benchmarks.stalls.lag import MAX_LAG_S, lag_counts, longest_lag

BACKEND: Final = f"bulk:{Path(__file__).with_name('backend.py')}:BulkBackend"
LISTINGS: Final = ("/v1/models", "/api/tags", "/api/ps", "/admin/models", "/me/models", "/metrics", "/props")
CHAT: Final = "/v1/chat/completions"


def cases() -> Iterator[tuple[str, str, dict[str, Any] | None]]:
    yield from ((f"listing {path}", path, None) for path in LISTINGS)
    hi = [{"role": "user", "content": "Hi"}]
    many = {"max_tokens": 8192, "logprobs": True, "top_logprobs": 20}
    yield "logprobs, chat", CHAT, {"messages": hi, "n": 2, **many}
    yield "logprobs, streamed chat", CHAT, {"messages": hi, "stream": True, **many}
    yield (
        "logprobs, completions",
        "/v1/completions",
        {"prompt": ["a"] * 256, "max_tokens": 32, "logprobs": 20},
    )
    response = {"input": "Hi", "max_output_tokens": 8192, "top_logprobs": 20}
    yield "logprobs, streamed response", "/v1/responses", {**response, "stream": True}
    options = {"options": {"num_predict": 8192}, "stream": False}
    yield "logprobs, Ollama", "/api/chat", {"messages": hi, "logprobs": True, "top_logprobs": 20, **options}
    yield "logprobs, llama-server", "/completion", {"prompt": "a", "n_predict": 8192, "n_probs": 20}
    yield "reply of 2,048 vectors", "/v1/embeddings", {"input": ["a"] * 2048}
    yield "reply of 3 million tokens", "/v1/tokenize", {"content": "word" * 3_000_000}
    one = {"max_tokens": 1}
    yield "body of one text", CHAT, {"messages": [{"role": "user", "content": '{"a"},\n' * 1_400_000}], **one}
    parts = [{"type": "text", "text": "a"}] * 590
    yield "body of 59,000 parts", CHAT, {"messages": [{"role": "user", "content": parts}] * 100, **one}
    yield (
        "body of 59,000 parts, Anthropic",
        "/v1/messages",
        {"messages": [{"role": "user", "content": parts}] * 100, **one},
    )
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": [0.123] * 1_500_000}}
    turns = [{"role": "assistant", "content": [call]}, *hi]
    yield "body of one past call", "/v1/messages", {"messages": turns, **one}
    yield "body of emoji", "/v1/completions", {"prompt": "🦙" * 1_200_000 + "\ud83d", **one}
    yield "body of 10,000 items", "/v1/responses", {"input": hi * 9999, "max_output_tokens": 1}
    yield "body of 2 million token ids", "/v1/completions", {"prompt": [12345] * 2_000_000, **one}
    yield "body of arrays of token ids", "/v1/embeddings", {"input": [[12345] * 8000] * 250}
    yield "body of 5 million numbers", "/v1/completions", {"prompt": [1] * 5_000_000, **one}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=2000)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    arguments, failed = parser.parse_args(), []
    with Llamayard(PYTHON_BACKENDS=BACKEND) as server:
        for name in ("model", *(f"other-{number}" for number in range(1, arguments.configs))):
            server.add_model(name, backend="bulk", embeddings=True)
        for name, path, fields in cases():
            if arguments.only not in name:
                continue
            body = json.dumps({"model": "model", **fields}) if fields else None
            before, started = lag_counts(server.http), time.monotonic()
            reply = server.http.request("POST" if body else "GET", path, content=body)
            took_s = time.monotonic() - started
            time.sleep(0.1)
            lag_s = longest_lag(lag_counts(server.http) - before)
            print(
                f"{name}: status {reply.status_code}, {len(reply.content) >> 20} MiB in {took_s:.1f} s; "
                f"lag under {lag_s['wall'] * 1000:g} ms, {lag_s['cpu'] * 1000:g} ms of it computing",
                flush=True,
            )
            failed += [name] * (lag_s["cpu"] > MAX_LAG_S or b"internal_error" in reply.content)
    sys.exit(f"FAILED: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
