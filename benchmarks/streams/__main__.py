"""Opens more and more streams from workers that cost next to nothing, to find the gateway's ceiling."""

import argparse
import sys
from typing import Final

import psutil

from benchmarks.harness import Llamayard
from benchmarks.streams import crowd

WORKERS: Final = 4
# The last heading is the rate that would keep the gateway's one core busy, if its cost stayed the same.
HEADINGS: Final = (
    *("streams", "open at once", "dropped", "tokens/s", "chunks/s", "p99 late, s"),
    *("gateway CPU", "gateway MiB", "chunks/CPU s"),
)


def measure(server: Llamayard, count: int, rate: int, seconds: int) -> int:
    """Print one row, and return the number of dropped streams."""
    gateway = psutil.Process(server.process.pid)
    cpu_before = sum(gateway.cpu_times()[:2])
    streams = crowd.listen(
        server.port, [f"worker{index % WORKERS}" for index in range(count)], rate * seconds
    )
    cpu_s = sum(gateway.cpu_times()[:2]) - cpu_before
    wall_s = max(each.ended_at for each in streams) - min(each.sent_at for each in streams)
    whole, chunks = sum(each.is_whole for each in streams), sum(each.chunks for each in streams)
    late_s = sorted(each.ended_at - each.sent_at - seconds for each in streams)[int(0.99 * count)]
    row = (
        *(count, crowd.most_open_at_once(streams), count - whole),
        *(round(whole * rate * seconds / wall_s), round(chunks / wall_s), f"{late_s:.2f}"),
        *(f"{cpu_s / wall_s:.0%}", gateway.memory_info().rss >> 20, round(chunks / cpu_s)),
    )
    print(*(f"{cell:>13}" for cell in row), flush=True)
    return count - whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[100, 250, 500, 1000, 2000, 4000])
    parser.add_argument("--rate", type=int, default=20, help="tokens a second in each stream")
    parser.add_argument("--seconds", type=int, default=20, help="the length of a stream")
    parser.add_argument("--short", action="store_true", help="only 1,000 streams, of 5 s")
    arguments = parser.parse_args()
    counts, seconds = ([1000], 5) if arguments.short else (arguments.streams, arguments.seconds)
    with Llamayard(PYTHON_BACKENDS=crowd.BACKEND) as server:
        for index in range(WORKERS):
            options = [f"rate:{arguments.rate}"]
            server.add_model(f"worker{index}", backend="mock", parallel=max(counts), options=options)
            server.http.post(f"/admin/models/worker{index}/load").raise_for_status()
        print(f"Streams of {arguments.rate} tokens a second for {seconds} s, from {WORKERS} workers")
        print(*(f"{heading:>13}" for heading in HEADINGS))
        dropped = sum(measure(server, count, arguments.rate, seconds) for count in counts)
    sys.exit(f"{dropped} streams were dropped" if dropped else 0)


if __name__ == "__main__":
    main()
