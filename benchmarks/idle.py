"""What a server costs while it does nothing: start time, memory and CPU."""

import subprocess
import time
from statistics import median

import psutil

from benchmarks.chat import Client, said
from benchmarks.harness import LLAMAYARD, Llamayard

ROUNDS = 5
WATCH_S = 10


def help_ms() -> float:
    started = time.perf_counter()
    subprocess.run([*LLAMAYARD, "--help"], capture_output=True, check=True)
    return 1000 * (time.perf_counter() - started)


def start_cost() -> tuple[float, float]:
    """Milliseconds until ready, and resident MiB then."""
    server = Llamayard()
    server.install("smollm2")
    started = time.perf_counter()
    with server:
        ready_ms = 1000 * (time.perf_counter() - started)
        time.sleep(0.5)
        return ready_ms, psutil.Process(server.process.pid).memory_info().rss / 2**20


def main() -> None:
    print(f"--help: {median(help_ms() for _ in range(ROUNDS)):.0f} ms")
    ready_ms, resident_mib = map(median, zip(*(start_cost() for _ in range(ROUNDS)), strict=True))
    print(f"gateway: ready in {ready_ms:.0f} ms, {resident_mib:.0f} MiB resident")
    with Llamayard() as server:
        server.install("smollm2")
        first = Client(server.port, "smollm2").ask([said("user", "Hi")], 4)
        print(f"first token of a model that is not loaded: {first.first_token_ms:.0f} ms")
        # Lets the worker save the prompt first.
        time.sleep(5)
        worker = psutil.Process(server.http.get("/admin/workers").json()[0]["pid"])
        print(f"idle worker: {worker.cpu_percent(WATCH_S):.1f}% of a core over {WATCH_S} s")


if __name__ == "__main__":
    main()
