"""The time of a whole step with our attention kernel and with ggml's, by depth and by tokens in the step.

With one thread it is CPU time, which other processes hardly disturb.
"""

import argparse
import time
from collections import defaultdict

import numpy as np

from backends.llama.native.context import Context
from benchmarks.attention.model import BATCH, KERNELS, add_arguments, open_context, use


def fill(context: Context, sequences: int, start: int, depth: int) -> None:
    """Bring every sequence to this depth. The others are copies of the first, in cells of their own."""
    use("ours")
    for position in range(start, depth, BATCH):
        context.add(0, range(100, 100 + min(BATCH, depth - position)), position, 0)
        context.decode()
    if sequences > 1 and depth:
        state = np.empty(context.state_bytes(0), np.uint8)
        if not (context.save(0, state) and all(context.restore(slot, state) for slot in range(1, sequences))):
            raise SystemExit("llama.cpp could not copy a sequence")


def step_seconds(context: Context, sequences: int, depth: int, tokens: int) -> float:
    for slot in range(sequences):
        context.add(slot, range(100, 100 + tokens), depth, 1)
    clock = time.thread_time if context.threads == 1 else time.perf_counter
    started = clock()
    context.decode()
    seconds = clock() - started
    for slot in range(sequences):
        context.truncate(slot, depth)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.steps", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 64, 512, 4096])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64, 128])
    parser.add_argument("--sequences", type=int, default=1, help="each has that depth and those tokens")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    depths, sequences = sorted(arguments.depths), arguments.sequences
    context = open_context(arguments, sequences * (depths[-1] + max(arguments.tokens)), sequences)
    print(f"{'depth':>6}{'tokens':>8}{'ours ms':>10}{'ggml ms':>10}{'ratio':>8}")
    for start, depth in zip([0, *depths], depths, strict=False):
        fill(context, sequences, start, depth)
        for tokens in arguments.tokens:
            times = defaultdict(list)
            # Short steps are noisier, and cheaper to repeat.
            for kernel in KERNELS * arguments.rounds * max(1, 4 // tokens):
                use(kernel)
                times[kernel].append(1000 * step_seconds(context, sequences, depth, tokens))
            ours, theirs = (min(times[kernel]) for kernel in KERNELS)
            print(f"{depth:6}{tokens:8}{ours:10.1f}{theirs:10.1f}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
