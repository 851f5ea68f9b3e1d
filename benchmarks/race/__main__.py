"""Times everyday workloads on llamayard and its peers, which take turns so that noise falls on all.

Peers are found on PATH, or through LLAMA_SERVER, OLLAMA and OTHER_LLAMAYARD. Figures are medians in ms.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.chat import said
from benchmarks.harness import program, pulled
from benchmarks.race import chart
from benchmarks.race.entrants import BASELINES, OURS, PEERS, Entrant, Ours
from benchmarks.race.workloads import WORKLOADS
from gateway.files import write_atomically

# Compute threads spin for a while after a step, and would slow the next entrant.
SETTLE_S = 0.3


def read_arguments() -> argparse.Namespace:
    found = [name for name, (needs, _) in PEERS.items() if program(needs)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--gguf", type=Path, help="the weights; by default smollm2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=found)
    parser.add_argument("--chart", type=Path, help="draw the ratios into this SVG file")
    return parser.parse_args()


def heat(entrants: dict[str, Entrant], workload: str, rounds: int, seed: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in entrants if entrants[name].runs(workload)}
    for number in range(rounds):
        for name, each in times.items():
            each.append(WORKLOADS[workload](entrants[name], Random(f"{workload} {seed} {number}")))
            time.sleep(SETTLE_S)
    return {name: median(each) for name, each in times.items()}


def figure(ms: float) -> str:
    return f"{ms:.1f}" if ms < 100 else f"{ms:,.0f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    arguments = read_arguments()
    weights = (arguments.gguf or pulled("smollm2") / "smollm2.gguf").resolve()
    entrants: dict[str, Entrant] = {OURS: Ours(weights, arguments.threads)}
    entrants |= {name: PEERS[name][1](weights, arguments.threads) for name in arguments.peers}
    if not arguments.peers:
        print("No peer is in the race; docs/performance.md says how to get them.")
    ratios: dict[str, float] = {}
    with ExitStack() as running:
        for entrant in entrants.values():
            running.enter_context(entrant.server)
            entrant.prepare()
            entrant.client.ask([said("user", "Warm up.")], 4)
        print_row("Workload", "Milliseconds for", *entrants, "Ratio")
        print_row("---", "---", *["---:"] * (len(entrants) + 1))
        for workload in arguments.only:
            medians = heat(entrants, workload, arguments.rounds, arguments.seed)
            if baselines := [medians[name] for name in BASELINES if name in medians]:
                ratios[workload] = medians[OURS] / min(baselines)
            figures = (figure(medians[name]) if name in medians else "" for name in entrants)
            ratio = f"{ratios[workload]:.2f}" if baselines else ""
            print_row(f"`{workload}`", WORKLOADS[workload].__doc__ or "", *figures, ratio)
    if arguments.chart and ratios:
        write_atomically(arguments.chart, chart.draw(ratios).encode())


main()
