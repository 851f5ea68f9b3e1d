"""Time per token through the whole server, over that of a loop that only decodes and takes the argmax."""

import argparse
import time
from pathlib import Path
from statistics import median

from backends.llama.native import library
from backends.llama.native.context import Context, Shape
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb
from benchmarks.chat import Client, said
from benchmarks.harness import Llamayard, pulled

TOKENS = 128
CONTEXT = 4096
# Compute threads spin for a while after a step, and would slow the other side.
SETTLE_S = 0.3


def bare_ms_per_token(context: Context, prompt_tokens: int, tokens: int) -> float:
    context.truncate(0)
    row = context.add(0, range(100, 100 + prompt_tokens), 0, 1)
    context.decode()
    started = time.perf_counter()
    for position in range(prompt_tokens, prompt_tokens + tokens):
        row = context.add(0, [int(context.logits(row).argmax())], position, 1)
        context.decode()
    return 1000 * (time.perf_counter() - started) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bare_loop", description=__doc__)
    parser.add_argument("--gguf", type=Path, help="the weights; by default smollm2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    weights = (arguments.gguf or pulled("smollm2") / "smollm2.gguf").resolve()
    spec = pb.ModelSpec(threads=arguments.threads)
    with library.captured_log(muted=True):
        context = Context(Model(str(weights), spec), spec, Shape(CONTEXT, 512, 1, 1))
    pairs = []
    with Llamayard(THREADS=arguments.threads) as server:
        # Drafts would hide the overhead that is being measured.
        server.add_model("model", weights, context_size=CONTEXT, speculation=False)
        for number in range(arguments.rounds):
            chat = [said("user", f"Story {number}. Tell me a long story about a harbour.")]
            reply = Client(server.port, "model").ask(chat, TOKENS, ignore_eos=True)
            time.sleep(SETTLE_S)
            bare_ms = bare_ms_per_token(context, reply.usage["prompt_tokens"], reply.tokens - 1)
            pairs.append((reply.ms_per_later_token, bare_ms))
            time.sleep(SETTLE_S)
    print(f"served: {median(served for served, _ in pairs):.2f} ms a token")
    print(f"bare:   {median(bare for _, bare in pairs):.2f} ms a token")
    print(f"ratio:  {median(served / bare for served, bare in pairs):.3f}")


if __name__ == "__main__":
    main()
