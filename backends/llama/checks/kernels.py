"""Runs a tiny model in each common weight type on the CPU, in a process of its own.

It prints a line of JSON before each step, so that a crash can be placed, and one with each step's result.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any, Final

import numpy as np
from gguf import GGMLQuantizationType

from backends.llama.checks import trial_model
from backends.llama.native import library
from backends.llama.native.library import lib
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb

WEIGHT_TYPES: Final = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
# One token takes the vector kernels. 77 fill AMX's tiles of 32 rows, the repacked kernels' groups of 16
# and of 4, and flash attention's tile of 64, and leave each a remainder.
BATCHES: Final = (1, 77)
_EXTRA_BUFFER = re.compile(r"(?<!\S)(?!CPU |CPU_Mapped |\S+_Host )(\S+) model buffer size")


def try_weight_type(name: str, path: Path, threads: int, repack: bool) -> None:
    _report(weight_type=name, tokens=0)
    weights = trial_model.write(path, GGMLQuantizationType[name])
    tokens = list(range(sum(BATCHES)))
    expected = trial_model.logits(weights, tokens)
    model = Model(str(path), pb.ModelSpec(llama=pb.LlamaSpec(repack=repack)))
    buffers = _EXTRA_BUFFER.findall("".join(model.log))
    context, start = _context(model, threads), 0
    for size in BATCHES:
        _report(weight_type=name, tokens=size, buffers=buffers)
        rows = slice(start, start := start + size)
        error = _deviation(_decode(context, tokens[rows], rows.start), expected[rows])
        _report(weight_type=name, tokens=size, buffers=buffers, deviation=error)
    lib.llama_free(context)
    model.close()
    path.unlink()


def _context(model: Model, threads: int) -> Any:
    params = lib.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = trial_model.CONTEXT_SIZE
    params.n_threads = params.n_threads_batch = threads
    # A GPU build would otherwise borrow the GPU for a batch.
    params.op_offload = False
    if not (context := lib.llama_init_from_model(model.pointer, params)):
        raise SystemExit("llama.cpp could not make a context")
    return context


def _decode(context: Any, tokens: list[int], position: int) -> trial_model.Floats:
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for row, token in enumerate(tokens):
        batch.token[row], batch.pos[row], batch.logits[row] = token, position + row, True
        batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
    if code := lib.llama_decode(context, batch):
        raise SystemExit(f"llama.cpp could not compute a batch (code {code})")
    lib.llama_batch_free(batch)
    return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(tokens), trial_model.VOCABULARY))


def _deviation(found: trial_model.Floats, expected: trial_model.Floats) -> float:
    """The worst token's error, relative to the size of its logits."""
    return float(np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))


def _report(**step: object) -> None:
    print(json.dumps(step), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are written")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repack", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    library.start()
    for name in WEIGHT_TYPES:
        try_weight_type(name, arguments.folder / "trial.gguf", arguments.threads, arguments.repack)


if __name__ == "__main__":
    main()
