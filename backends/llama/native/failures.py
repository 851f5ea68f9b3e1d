"""Turns what llama.cpp logged during a failed load into a cause and a remedy, and handles fatal steps."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Final

from backends.errors import WorkerError
from backends.markers import COMPUTE_FAILED

_REFETCH = "Download or convert the file again"
_REMEDIES: Final = (
    (
        r"unknown (model architecture|pre-tokenizer type|tokenizer)|unsupported model architecture",
        "This version of llama.cpp cannot run that architecture; upgrade llamayard or choose another model",
    ),
    (
        r"out of memory|failed to allocate|unable to allocate|bad_alloc",
        "Lower context_size, kv_pool or gpu_layers, or use a smaller quantisation",
    ),
    (r"not within the file bounds|failed to read|unexpectedly reached end|invalid magic", _REFETCH),
    (r"failed to open|No such file|Permission denied", "Check the path and its permissions"),
    (
        r"cache (type|quantization)|quantized V cache|block size",
        "Change cache_type_k and cache_type_v; a quantised V cache also needs flash_attention",
    ),
    (r"LoRA|lora|adapter", "Use a GGUF adapter that was trained for these weights"),
    (r"missing tensor|wrong shape|wrong number of tensors|key not found|wrong type", _REFETCH),
)
_COMPLAINT = re.compile(r"error|failed|unable|invalid|unknown|requires|does not|not supported", re.IGNORECASE)
_SOURCE = re.compile(r"^(\w+: |error loading model( \w+)?: )+")


def load_failure(what: str, log: Sequence[str]) -> WorkerError:
    """`what` names the thing that would not load, such as "the weights in /models/a.gguf"."""
    # The reason is among the last lines; earlier ones quote the file's metadata.
    lines = [line.strip() for line in log[-8:] if _COMPLAINT.search(line)]
    reason = lines[0] if lines else "it gave no reason"
    remedy = "See the worker's log for what llama.cpp reported"
    for pattern, advice in _REMEDIES:
        if found := next((line for line in lines if re.search(pattern, line)), None):
            reason, remedy = found, advice
            break
    reason = _SOURCE.sub("", reason).rstrip(".")
    return WorkerError("model_load_failed", f"llama.cpp could not load {what}: {reason}", remedy)


def exit_if_fatal(code: int) -> None:
    """End the worker after a code of `llama_process` below -1, so that the gateway starts another.

    The context's state is then in doubt, and Metal refuses all further work until its backend is made anew.
    """
    if code < -1:
        print(f"\n{COMPUTE_FAILED}{code}", file=sys.stderr, flush=True)
        os._exit(1)
