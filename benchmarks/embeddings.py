"""Times 256 short texts on llamayard and llama-server, which take turns so that noise falls on both.

llama-server is found on PATH, or through LLAMA_SERVER. Figures are medians in milliseconds.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics
from random import Random
from statistics import median
from typing import Final

from benchmarks.harness import LlamaServer, Llamayard, Server, pulled

TEXTS: Final = 256
WORDS: Final = [word for _, page in sorted(topics.items()) for word in page.split() if word.isalpha()]
# For each way of sending the texts: how many go in a request, and how many requests are in flight.
WORKLOADS: Final = {
    "one request": (TEXTS, 1),
    "16 texts each, 16 callers": (16, 16),
    "one text each, 16 callers": (1, 16),
    "one at a time": (1, 1),
}
# A slot takes one text, so llama-server needs many to fill a step.
PEER_SLOTS: Final = (8, 32)
# Compute threads spin for a while after a step, and would slow the next server.
SETTLE_S: Final = 0.3


def milliseconds(server: Server, chance: Random, per_request: int, callers: int) -> float:
    texts = [" ".join(chance.choices(WORDS, k=chance.randint(6, 18))) for _ in range(TEXTS)]
    requests = [texts[start : start + per_request] for start in range(0, TEXTS, per_request)]

    def embed(inputs: list[str]) -> int:
        response = server.http.post("/v1/embeddings", json={"model": "minilm", "input": inputs})
        return len(response.raise_for_status().json()["data"])

    time.sleep(SETTLE_S)
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        if sum(pool.map(embed, requests)) != TEXTS:
            raise RuntimeError(f"{server.command[0]} left out some vectors")
    return (time.perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ours = Llamayard(THREADS=arguments.threads)
    ours.install("minilm")
    servers: dict[str, Server] = {"llamayard": ours}
    for slots in PEER_SLOTS:
        flags = f"--embeddings -t {arguments.threads} -np {slots} -c {512 * slots} -ub 512".split()
        servers[f"llama-server -np {slots}"] = LlamaServer(pulled("minilm") / "minilm.gguf", *flags)
    with ExitStack() as running:
        for server in servers.values():
            milliseconds(running.enter_context(server), Random("warm up"), TEXTS, 1)
        print(f"| {TEXTS} texts | {' | '.join(servers)} | Ratio to the faster |")
        print("|---" + "|---:" * (len(servers) + 1) + "|")
        for name, shape in WORKLOADS.items():
            rounds = [
                [milliseconds(server, Random(f"{name} {number}"), *shape) for server in servers.values()]
                for number in range(arguments.rounds)
            ]
            own, *peers = (median(times) for times in zip(*rounds, strict=True))
            figures = " | ".join(f"{figure:,.0f}" for figure in (own, *peers))
            print(f"| {name} | {figures} | {own / min(peers):.2f} |", flush=True)


if __name__ == "__main__":
    main()
