"""How near the attention kernel and ggml's come to memory bandwidth when decoding, and to sgemm on prompts.

It uses every core that it may run on, as NumPy's BLAS does. For one core, run it under `taskset -c 0`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from backends.llama.attention.choice import verified
from backends.llama.attention.operation import Inputs, Operation
from gateway import machine

# Query heads, KV heads and head size.
SHAPES = {"SmolLM2-135M": (9, 3, 64), "SmolLM2-1.7B": (32, 32, 64), "Llama-3-8B": (32, 8, 128)}
BYTES_PER_VALUE = {"f16": 2.0, "q8_0": 34 / 32}
# Decoding cycles through this many bytes of keys and values, so that no CPU cache holds them.
COLD_BYTES = 160 << 20
SGEMM_SIZE = 1536
ROUNDS = 3
# Compute threads spin for a while after their work, and would slow the other library's.
SETTLE_S = 0.2


def best_seconds(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def machine_limits() -> tuple[float, float]:
    """Bytes a second that sgemv reads from memory, and the FLOPS of sgemm."""
    wide, square = np.ones((COLD_BYTES >> 14, 4096), np.float32), np.ones((SGEMM_SIZE,) * 2, np.float32)
    bandwidth = wide.nbytes / best_seconds(lambda: wide @ wide[0], 10)
    flops = 2 * SGEMM_SIZE**3 / best_seconds(lambda: square @ square, 10)
    time.sleep(SETTLE_S)
    return bandwidth, flops


def inputs(shape: tuple[int, int, int], tokens: int, depth: int, cache: str) -> Inputs:
    heads, kv_heads, size = shape
    random = np.random.default_rng(0)
    q = random.standard_normal((1, tokens, heads, size), np.float32)
    k = random.standard_normal((depth, kv_heads, size), np.float32)
    is_seen = np.arange(depth) <= np.arange(depth - tokens, depth)[None, :, None]
    mask = np.where(is_seen, 0, -np.inf).astype(np.float32)
    return Inputs(q, k, k, mask, np.arange(depth, dtype=np.int32)[None], cache, cache)


def seconds_each(case: Inputs, copies: int, threads: int) -> tuple[float, float]:
    """The time of one operation with our kernel, and with ggml's."""
    (hook, name), layers = verified(), [Operation(case) for _ in range(copies)]

    def compute_all(kernel: str | None) -> None:
        hook.select(kernel)
        for layer in layers:
            layer.compute(threads)

    ours, theirs = (
        best_seconds(partial(compute_all, name), 2 * ROUNDS),
        best_seconds(partial(compute_all, None), 2),
    )
    for layer in layers:
        layer.close()
    return ours / copies, theirs / copies


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.limits", description=__doc__)
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    arguments = parser.parse_args()
    threads, depth, (bandwidth, flops) = machine.cpu_threads(), arguments.depth, machine_limits()
    print(
        f"{verified()[1]} on {threads} cores: RAM {bandwidth / 1e9:.1f} GB/s, sgemm {flops / 1e9:.0f} GFLOPS"
    )
    print(f"{'shape':14}{'cache':6}{'tokens':>7}{'ours':>15}{'of limit':>10}{'ggml':>8}{'speed-up':>10}")
    for label, (heads, kv_heads, size) in SHAPES.items():
        for cache, value_bytes in BYTES_PER_VALUE.items():
            kv_bytes = 2 * depth * kv_heads * size * value_bytes
            for tokens in arguments.tokens:
                case = inputs((heads, kv_heads, size), tokens, depth, cache)
                ours, theirs = seconds_each(
                    case, int(COLD_BYTES // kv_bytes) + 1 if tokens == 1 else 1, threads
                )
                operations = 4 * heads * size * int(np.count_nonzero(case.mask == 0))
                work, limit, unit = (
                    (kv_bytes, bandwidth, "GB/s") if tokens == 1 else (operations, flops, "GFLOPS")
                )
                print(
                    f"{label:14}{cache:6}{tokens:7}{work / ours / 1e9:8.1f} {unit:6}"
                    f"{work / ours / limit:10.0%}{work / theirs / 1e9:8.1f}{theirs / ours:10.1f}"
                )


if __name__ == "__main__":
    main()
