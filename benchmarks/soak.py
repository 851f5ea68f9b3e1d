"""Clients that come and go on two models, while a worker is killed or frozen every 20 s.

It fails unless every request ends in a reply or a named error, nothing leaks, the event loop is never
held for over 100 ms, and each key's usage is the sum of its receipts.
"""

import argparse
import json
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from random import Random
from statistics import median
from typing import Any, Final

import httpx
import psutil

from benchmarks.harness import Llamayard, pulled, wait_for
from benchmarks.ledger import Sent, reconcile
from benchmarks.race import texts
from benchmarks.stalls.lag import MAX_LAG_S, lag_counts, longest_lag
from benchmarks.streams import crowd

MODELS: Final = ("first", "second")
ADMIN: Final = "soak"
KEYS: Final = ("ann", "bob", "cyd", "dee")
SIGNALS: Final = (signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV, signal.SIGSTOP)
EXPECTED: Final = frozenset(("replied", "left", "worker_crashed", "worker_stalled"))
LEAVING_SHARE: Final = 0.2
# A client that hears nothing for this long counts its request as hung.
PATIENCE_S: Final = 120
MAX_GROWTH: Final = 0.05


@dataclass(frozen=True)
class Holdings:
    processes: int
    descriptors: int


def ask(http: httpx.Client, random: Random, sent: Sent) -> str:
    """Send one chat, note what came back, and name its outcome. A client may leave at a random moment."""
    streamed, leaves = random.random() < 0.7, random.random() < LEAVING_SHARE
    body = {"model": sent.model, "messages": texts.story_request(random), "max_tokens": sent.max_tokens}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
    wait_s = random.uniform(0.01, 3) if leaves else PATIENCE_S
    leaves_at = time.monotonic() + wait_s
    events: list[dict[str, Any]] = []
    headers = {"x-request-id": sent.id}
    try:
        with http.stream(
            "POST", "/v1/chat/completions", json=body, headers=headers, timeout=wait_s
        ) as response:
            for line in response.iter_lines():
                if leaves and time.monotonic() > leaves_at:
                    return "left"
                if (text := line.removeprefix("data: ")).startswith("{"):
                    events.append(event := json.loads(text))
                    sent.note(event)
    except httpx.TimeoutException:
        return "left" if leaves else "hung"
    except httpx.TransportError as error:
        return f"cut off ({type(error).__name__})"
    if error_code := next((event["error"]["code"] for event in events if "error" in event), None):
        return str(error_code)
    is_whole = any(choice["finish_reason"] for event in events for choice in event["choices"])
    return "replied" if is_whole and sent.receipt else "ended with no reason"


def keep_asking(url: str, key: str, secret: str, seed: int, ends_at: float) -> list[Sent]:
    requests: list[Sent] = []
    random, headers = Random(seed), {"authorization": f"Bearer {secret}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False) as http:
        while time.monotonic() < ends_at:
            sent = Sent(f"soak-{seed}-{len(requests)}", key, random.choice(MODELS), random.randint(1, 32))
            sent.outcome = ask(http, random, sent)
            requests.append(sent)
    return requests


def strike(server: Llamayard, random: Random, blow: signal.Signals, struck: set[int]) -> None:
    ready = {each["pid"] for each in server.http.get("/admin/workers").json() if each["state"] == "ready"}
    if targets := sorted(ready - struck):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid := random.choice(targets)).send_signal(blow)
            struck.add(pid)


def at_rest(server: Llamayard) -> Holdings:
    """The processes that outlive an unload, and the descriptors with no client and both models idle."""
    gateway = psutil.Process(server.process.pid)
    wait_for(lambda: not server.http.get("/admin/requests").json(), "the last request to end")
    for model in MODELS:
        server.http.post(f"/admin/models/{model}/unload").raise_for_status()
    processes = len(gateway.children(recursive=True))
    # With no worker, gRPC may or may not have let go of its own descriptors yet.
    for model in MODELS:
        server.http.post(f"/admin/models/{model}/load")
    # It closes a channel's sockets a moment after the channel.
    time.sleep(3)
    return Holdings(processes, gateway.num_fds())


def soak(server: Llamayard, clients: int, seconds: int, every_s: int) -> list[str]:
    """Print the figures, and return what went wrong."""
    keys = [(name, server.http.post("/admin/keys", json={"name": name}).json()["key"]) for name in KEYS]
    before, gateway = at_rest(server), psutil.Process(server.process.pid)
    random, blows, ends_at = Random(0), cycle(SIGNALS), time.monotonic() + seconds
    struck: set[int] = set()
    resident_mib = []
    with ThreadPoolExecutor(clients) as threads:
        tallies = [
            threads.submit(keep_asking, server.url, *keys[seed % len(keys)], seed, ends_at)
            for seed in range(clients)
        ]
        while time.monotonic() < ends_at:
            time.sleep(1)
            resident_mib.append(gateway.memory_info().rss / 2**20)
            if len(resident_mib) % every_s == 0 and time.monotonic() < ends_at:
                strike(server, random, next(blows), struck)
    requests = [sent for tally in tallies for sent in tally.result()]
    outcomes = Counter(sent.outcome for sent in requests)
    after, reported = at_rest(server), server.log.count("Crash report: ")
    mismatches = reconcile(requests, server.log, server.http.get("/admin/usage").json())
    lag_s = longest_lag(lag_counts(server.http))
    fifth = len(resident_mib) // 5
    fifths = [median(resident_mib[index * fifth : (index + 1) * fifth]) for index in range(5)]

    print(f"{outcomes.total()} requests:", ", ".join(f"{n} {name}" for name, n in outcomes.most_common()))
    print(f"{len(struck)} workers killed or frozen, {reported} crash reports")
    print(f"descriptors at rest: {before.descriptors} before, {after.descriptors} after")
    print(f"processes left: {after.processes}")
    print("gateway MiB in each fifth of the run:", ", ".join(f"{mib:.1f}" for mib in fifths))
    print(f"the loop's lag stayed under {lag_s['wall']:g} s, {lag_s['cpu']:g} s of it computing")
    receipts = sum(bool(sent.receipt) for sent in requests)
    print(
        f"{len(keys)} keys, {receipts} receipts, {len(mismatches)} mismatches of usage",
        *mismatches[:10],
        sep="\n  ",
    )
    faults = {
        "the usage is not the sum of the receipts": mismatches,
        # The rest of the lag is the machine's, whose cores the workers and the clients keep busy.
        "the event loop was held": lag_s["cpu"] > MAX_LAG_S,
        "a request ended badly": not outcomes.keys() <= EXPECTED,
        "no request was answered": not outcomes["replied"],
        "the reports do not match the blows": reported != len(struck),
        "a process leaked": after.processes or any(map(psutil.pid_exists, struck)),
        "a descriptor leaked": after.descriptors > before.descriptors,
        # The first fifth fills caches and bounded lists.
        "the gateway's memory grew": fifths[-1] > fifths[1] * (1 + MAX_GROWTH),
        "the gateway logged a traceback": "Traceback" in server.log,
    }
    return [fault for fault, happened in faults.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--short", action="store_true", help="one minute, with a blow every 10 s")
    parser.add_argument("--scripted", action="store_true", help="no real models, so far more requests")
    arguments = parser.parse_args()
    settings = {"STALL_TIMEOUT": 8, "THREADS": 1, "ADMIN_KEY": ADMIN, "LOG_JSON": "true"}
    with Llamayard(PYTHON_BACKENDS=crowd.BACKEND, **settings) as server:
        server.http.headers["authorization"] = f"Bearer {ADMIN}"
        for model in MODELS:
            if arguments.scripted:
                server.add_model(model, backend="mock", options=["rate:100"])
            else:
                server.add_model(model, pulled("smollm2") / "smollm2.gguf", context_size=1024, kv_pool=4096)
        faults = soak(server, arguments.clients, *((60, 10) if arguments.short else (arguments.seconds, 20)))
    sys.exit(f"FAILED: {'; '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
