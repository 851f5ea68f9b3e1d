"""Times each kind of model with all threads and with one: idle, beside busy processes, and two at once.

Figures are medians in milliseconds. The last line gives the time to take the threads back.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from statistics import fmean, median
from typing import Final

from benchmarks import long_audio
from benchmarks.chat import Client, said
from benchmarks.embeddings import WORDS
from benchmarks.harness import Llamayard, pulled
from benchmarks.race import texts
from benchmarks.race.busy import busy_process

# Long enough for a worker to take its threads back, so that each round has to shed them anew.
REST_S: Final = 0.7
TEXTS: Final = 64


def decode(server: Llamayard, random: Random, model: str = "first") -> float:
    """One stream, per token"""
    reply = Client(server.port, model).ask(texts.story_request(random), 128, ignore_eos=True)
    return reply.total_ms / reply.tokens


def prefill(server: Llamayard, random: Random) -> float:
    """A new 300-word prompt"""
    return Client(server.port, "first").ask([said("user", texts.prose(random, 300))], 1).total_ms


def pair(server: Llamayard, random: Random) -> float:
    """Two models at once, per token of each"""
    seed = random.random()
    with ThreadPoolExecutor() as pool:
        return fmean(pool.map(lambda model: decode(server, Random(seed), model), ("first", "second")))


def embed(server: Llamayard, random: Random) -> float:
    """Embeddings of 60 words, one at a time, per text"""
    bodies = [{"model": "minilm", "input": " ".join(random.choices(WORDS, k=60))} for _ in range(TEXTS)]
    started = time.perf_counter()
    for body in bodies:
        server.http.post("/v1/embeddings", json=body).raise_for_status()
    return 1000 * (time.perf_counter() - started) / TEXTS


def transcribe(server: Llamayard, _random: Random) -> float:
    """Whisper on 12 seconds of speech"""
    path = server.folder / "speech.wav"
    if not path.exists():
        body = {"model": "piper-ljspeech", "input": long_audio.TEXT, "response_format": "wav"}
        path.write_bytes(server.http.post("/tts", json=body).raise_for_status().content)
    started = time.perf_counter()
    if long_audio.MARK not in long_audio.transcribe(server, path):
        raise RuntimeError("Whisper misheard the speech")
    return 1000 * (time.perf_counter() - started)


WORKLOADS: Final[dict[str, Callable[[Llamayard, Random], float]]] = {
    workload.__name__: workload for workload in (decode, prefill, pair, embed, transcribe)
}


def create_server(threads: int, workloads: list[str]) -> Llamayard:
    server = Llamayard(THREADS=threads, KEEP_ALIVE=-1, PROMPT_CACHE_DISK=0)
    for name in ("first", "second"):
        server.add_model(name, pulled("smollm2") / "smollm2.gguf", context_size=2048, speculation=False)
    server.install("minilm")
    for name in ("whisper-tiny", "piper-ljspeech") if "transcribe" in workloads else ():
        server.install(name)
    return server


def measure(server: Llamayard, workload: str, busy: int, number: int) -> float:
    time.sleep(REST_S)
    with ExitStack() as running:
        for _ in range(busy):
            running.enter_context(busy_process())
        return WORKLOADS[workload](server, Random(f"{workload} {busy} {number}"))


def recovery_ms(server: Llamayard, busy: int) -> float:
    """From the end of the busy processes until a stream has all of its threads again."""

    def has_all() -> bool:
        worker = next(each for each in server.http.get("/admin/workers").json() if each["model"] == "first")
        return bool(worker["threads_in_use"] == worker["threads"])

    with ThreadPoolExecutor(1) as background:
        with ExitStack() as running:
            for _ in range(busy):
                running.enter_context(busy_process())
            chat = texts.story_request(Random(0))
            stream = background.submit(Client(server.port, "first").ask, chat, 300, ignore_eos=True)
            time.sleep(1)
        started = time.perf_counter()
        while not has_all():
            if stream.done():
                raise RuntimeError("The stream ended before its threads were taken back")
            time.sleep(0.1)
        return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contention", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--busy", type=int, default=1, help="the number of busy processes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    arguments = parser.parse_args()
    threads, rounds = arguments.threads, range(arguments.rounds)
    with create_server(threads, arguments.only) as every, create_server(1, arguments.only) as one:
        print(f"| Milliseconds for | Busy processes | `threads: {threads}` | `threads: 1` | Ratio |")
        print("|---|---:|---:|---:|---:|")
        for name in arguments.only:
            for server in (every, one):
                WORKLOADS[name](server, Random("warm up"))
            for busy in (0,) if name == "pair" else (0, arguments.busy):
                times = [[measure(each, name, busy, number) for each in (every, one)] for number in rounds]
                shared, single = map(median, zip(*times, strict=True))
                figures = f"{shared:,.1f} | {single:,.1f} | {shared / single:.2f}"
                print(f"| {WORKLOADS[name].__doc__} | {busy} | {figures} |", flush=True)
        if "decode" in arguments.only:
            print(f"\nThe threads were back after {recovery_ms(every, arguments.busy):,.0f} ms.")


if __name__ == "__main__":
    main()
