"""A real model whose attention kernel can be changed between steps."""

import argparse
from pathlib import Path

from backends.llama.attention.choice import verified
from backends.llama.native import library
from backends.llama.native.context import Context, Shape
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb
from benchmarks.harness import pulled

BATCH = 512
KERNELS = ("ours", "ggml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gguf", type=Path, help="the weights; by default smollm2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", default="f16", help="the type of the KV cache")


def open_context(arguments: argparse.Namespace, cells: int, sequences: int = 1) -> Context:
    weights = (arguments.gguf or pulled("smollm2") / "smollm2.gguf").resolve()
    settings = pb.LlamaSpec(cache_type_k=arguments.cache, cache_type_v=arguments.cache)
    spec = pb.ModelSpec(threads=arguments.threads, llama=settings)
    with library.captured_log(muted=True):
        return Context(Model(str(weights), spec), spec, Shape(cells, BATCH, sequences, BATCH))


def use(kernel: str) -> None:
    hook, name = verified()
    hook.select(name if kernel == "ours" else None)
