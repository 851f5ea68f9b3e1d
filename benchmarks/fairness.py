"""What one person's flood costs another, when the two share a key and when each has a key."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from statistics import median
from threading import Event
from typing import Any, Final

import httpx
import psutil

from benchmarks.chat import Message, said
from benchmarks.harness import Llamayard, pulled, wait_for
from benchmarks.race import texts
from benchmarks.streams import crowd

ADMIN: Final = "benchmark"
SLOTS: Final = 2
QUEUE: Final = 8
LARGE_BODY_BYTES: Final = 10 * 2**20


class Person:
    def __init__(self, server: Llamayard, key: str) -> None:
        headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=server.url, headers=headers, timeout=600, trust_env=False)

    def chat(self, messages: list[Message], max_tokens: int) -> httpx.Response:
        body = {"model": "model", "messages": messages, "max_tokens": max_tokens, "ignore_eos": True}
        return self.http.post("/v1/chat/completions", json=body)


def new_key(server: Llamayard, name: str) -> str:
    return str(Person(server, ADMIN).http.post("/admin/keys", json={"name": name}).json()["key"])


@contextmanager
def flooding(person: Person) -> Iterator[None]:
    """Keep the slots and the queue full of new prompts, which also fill the cache."""
    over = Event()

    def keep_asking(random: Random) -> None:
        while not over.is_set():
            if person.chat([said("user", texts.prose(random, 100))], 24).status_code == 429:
                time.sleep(0.05)

    with ThreadPoolExecutor(callers := SLOTS + QUEUE) as threads:
        floods = [threads.submit(keep_asking, Random(seed)) for seed in range(callers)]
        try:
            yield
        finally:
            over.set()
    for flood in floods:
        flood.result()


def beside_a_flood(shares_key: bool, seconds: float) -> dict[str, Any]:
    settings = {"MAX_QUEUE": QUEUE, "PROMPT_CACHE_RAM": 0, "PROMPT_CACHE_DISK": 0}
    with Llamayard(ADMIN_KEY=ADMIN, **settings) as server:
        weights = pulled("smollm2") / "smollm2.gguf"
        server.add_model("model", weights, parallel=SLOTS, context_size=1024, kv_pool=2048)
        ann = Person(server, new_key(server, "ann"))
        bob = ann if shares_key else Person(server, new_key(server, "bob"))
        document = [said("user", texts.prose(Random(99), 200))]
        bob.chat(document, 1).raise_for_status()
        waits_ms, refused = [], 0
        with flooding(ann):
            ends_at = time.monotonic() + seconds
            while time.monotonic() < ends_at:
                time.sleep(0.5)
                reply = bob.chat([said("user", "Hi")], 1)
                if reply.status_code == 429:
                    refused += 1
                else:
                    waits_ms.append(reply.raise_for_status().json()["llamayard"]["queue_ms"])
        usage = bob.chat(document, 1).json()["usage"]
    return {
        "Answered": len(waits_ms),
        "Refused": refused,
        "Median wait, ms": round(median(waits_ms)) if waits_ms else None,
        "Longest wait, ms": round(max(waits_ms)) if waits_ms else None,
        "Still cached": f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']}",
    }


def large_bodies(count: int) -> str:
    """Send them all at once to a model whose only slot is taken."""
    with Llamayard(ADMIN_KEY=ADMIN, PYTHON_BACKENDS=crowd.BACKEND, QUEUE_TIMEOUT=5) as server:
        server.add_model("model", backend="mock", options=["rate:1"], parallel=1)
        person, gateway = Person(server, ADMIN), psutil.Process(server.process.pid)
        body = {"model": "model", "messages": [said("user", "Hi")], "max_tokens": 600, "stream": True}
        chat, resident = [said("user", "a" * LARGE_BODY_BYTES)], list[int]()
        with (
            person.http.stream("POST", "/v1/chat/completions", json=body),
            ThreadPoolExecutor(count) as threads,
        ):
            idle_mib = gateway.memory_info().rss >> 20
            replies = [threads.submit(person.chat, chat, 1) for _ in range(count)]

            def have_ended() -> bool:
                resident.append(gateway.memory_info().rss >> 20)
                return all(reply.done() for reply in replies)

            wait_for(have_ended, "the large requests")
    refused = Counter(reply.result().status_code for reply in replies)[429]
    return (
        f"{count} bodies of 10 MiB: {refused} refused; the gateway had {idle_mib} MiB before, "
        f"{median(resident):.0f} while the others waited, and peaked at {max(resident)} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="the length of each flood; 0 skips them")
    seconds = parser.parse_args().seconds
    for label, shares_key in (("One shared key", True), ("A key each", False)) if seconds else ():
        figures = beside_a_flood(shares_key, seconds)
        print(f"{label}:", "; ".join(f"{name} {value}" for name, value in figures.items()), flush=True)
    for count in (13, 40):
        print(large_bodies(count), flush=True)


if __name__ == "__main__":
    main()
