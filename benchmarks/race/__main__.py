"""Times everyday workloads on llamayard and its peers, which take turns so that noise falls on all.

Peers are found on PATH, or through LLAMA_SERVER, OLLAMA and OTHER_LLAMAYARD. Figures are medians in ms.
"""

import argparse
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from statistics import median

from benchmarks import embeddings
from benchmarks.chat import said
from benchmarks.harness import program, pulled
from benchmarks.race import chart
from benchmarks.race.entrants import BASELINES, EMBEDDINGS, OURS, PEERS, Entrant, Kind, Ours, Setup
from benchmarks.race.heats import COUNTS, FOR_LARGE_MODELS, HEATS, LONG, ROWS, Heat
from benchmarks.tokenizer import tokenizer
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
    parser.add_argument("--only", nargs="+", choices=ROWS, help="rows that share a request come together")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=found)
    parser.add_argument("--chart", type=Path, help="draw the ratios into this SVG file")
    return parser.parse_args()


def chosen_heats(arguments: argparse.Namespace, weights: Path) -> list[Heat]:
    rows = set(arguments.only or (row for row in ROWS if arguments.gguf or row not in FOR_LARGE_MODELS))
    heats = []
    for heat in (heat for heat in HEATS if rows.intersection(heat.rows)):
        if heat.setup == LONG and (trained := tokenizer(weights).trained_context) < LONG.context:
            print(f"Leaving out {' and '.join(heat.rows)}: the model's context is only {trained:,} tokens.")
        else:
            heats.append(heat)
    return heats


@contextmanager
def started(
    kinds: Mapping[str, Kind], weights: Path, threads: int, setup: Setup
) -> Iterator[dict[str, Entrant]]:
    if setup == EMBEDDINGS:
        weights = pulled("minilm") / "minilm.gguf"
    entrants: dict[str, Entrant] = {name: kind(weights, threads, setup) for name, kind in kinds.items()}
    with ExitStack() as running:
        for entrant in entrants.values():
            running.enter_context(entrant.server)
            entrant.prepare()
            if setup == EMBEDDINGS:
                embeddings.milliseconds(entrant.server, Random("warm up"), embeddings.TEXTS, 1)
            else:
                entrant.client.ask([said("user", "Warm up.")], 4)
        yield entrants


def measure(entrants: dict[str, Entrant], heat: Heat, rounds: int, seed: int) -> dict[str, dict[str, float]]:
    """For each row, each entrant's median."""
    results: dict[str, list[Sequence[float]]] = {
        name: [] for name, entrant in entrants.items() if entrant.runs(heat.name, heat.setup)
    }
    for number in range(rounds):
        for name, each in results.items():
            each.append(heat.run(entrants[name], Random(f"{heat.name} {seed} {number}")))
            time.sleep(SETTLE_S)
    return {
        row: {name: median(figures[index] for figures in each) for name, each in results.items()}
        for index, row in enumerate(heat.rows)
    }


def figure(row: str, value: float) -> str:
    return f"{value:.1f}" if value < 100 and row not in COUNTS else f"{value:,.0f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    arguments = read_arguments()
    weights = (arguments.gguf or pulled("smollm2") / "smollm2.gguf").resolve()
    kinds: dict[str, Kind] = {OURS: Ours} | {name: PEERS[name][1] for name in arguments.peers}
    if not arguments.peers:
        print("No peer is in the race; docs/performance.md says how to get them.")
    heats = chosen_heats(arguments, weights)
    print_row("Workload", "Milliseconds for", *kinds, "Ratio")
    print_row("---", "---", *["---:"] * (len(kinds) + 1))
    ratios: dict[str, float] = {}
    for setup in dict.fromkeys(heat.setup for heat in heats):
        group = [heat for heat in heats if heat.setup == setup]
        needed = {name: kind for name, kind in kinds.items() if any(kind.runs(h.name, setup) for h in group)}
        with started(needed, weights, arguments.threads, setup) as entrants:
            for heat in group:
                for row, medians in measure(entrants, heat, arguments.rounds, arguments.seed).items():
                    baselines = [medians[name] for name in BASELINES if name in medians]
                    if baselines and row not in COUNTS:
                        ratios[row] = medians[OURS] / min(baselines)
                    figures = (figure(row, medians[name]) if name in medians else "" for name in kinds)
                    ratio = f"{ratios[row]:.2f}" if row in ratios else ""
                    print_row(f"`{row}`", heat.rows[row], *figures, ratio)
    if arguments.chart and ratios:
        peers = [name for name in BASELINES if name in kinds]
        write_atomically(arguments.chart, chart.draw(ratios, peers).encode())


main()
