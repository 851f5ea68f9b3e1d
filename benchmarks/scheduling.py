"""The share of the engine's time that goes to admission, cache lookups and planning, as the cache grows.

The figures are the worker's own counters. The large cache has ten times the pool and the prompts.
"""

import argparse
from pathlib import Path
from random import Random

from benchmarks.chat import Client, said
from benchmarks.harness import Llamayard, pulled
from benchmarks.race import texts

USUAL_POOL, USUAL_PROMPTS = 16384, 50
ROUNDS, CLIENTS = 5, 8


def counters(server: Llamayard) -> dict[str, float]:
    (worker,) = server.http.get("/admin/workers").json()
    return dict(worker["counters"])


def scheduling_share(weights: Path, threads: int, scale: int) -> float:
    random = Random(0)
    openings = [said("system", texts.prose(random, 150)) for _ in range(10)]
    with Llamayard(THREADS=threads, PROMPT_CACHE_DISK="16GiB") as server:
        server.add_model("model", weights, context_size=4096, kv_pool=scale * USUAL_POOL)
        client = Client(server.port, "model")

        def chats(count: int) -> list[list[dict[str, str]]]:
            return [[random.choice(openings), said("user", texts.prose(random, 35))] for _ in range(count)]

        for _ in range(scale):
            client.ask_at_once(chats(USUAL_PROMPTS), 1)
        before = counters(server)
        for _ in range(ROUNDS):
            client.ask_at_once(chats(CLIENTS), 16)
            client.ask(chats(1)[0], 64)
        after = counters(server)
    return (after["schedule_s"] - before["schedule_s"]) / (after["step_s"] - before["step_s"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    parser.add_argument("--gguf", type=Path, help="the weights; by default smollm2")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    weights = (arguments.gguf or pulled("smollm2") / "smollm2.gguf").resolve()
    for scale in (1, 10):
        share = scheduling_share(weights, arguments.threads, scale)
        print(f"{scale * USUAL_PROMPTS} cached prompts, pool of {scale * USUAL_POOL}: {share:.2%} of a step")


if __name__ == "__main__":
    main()
