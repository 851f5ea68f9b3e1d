"""A llama.cpp context: its batch, its logits and its KV memory. One thread at a time may use it."""

import ctypes
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import WorkerError
from backends.llama.drafting import snapshots, speculates
from backends.llama.native import library
from backends.llama.native.failures import exit_if_fatal, load_failure
from backends.llama.native.library import lib, with_gil
from backends.llama.native.model import Model
from backends.llama.options import choose, count_option, switched_on
from backends.protocol import worker_pb2 as pb
from backends.threads.governor import governor

Logits = NDArray[np.float32]
State = NDArray[np.uint8]

_CACHE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4_0": 2, "iq4_nl": 20,
}  # fmt: skip
_ROPE_SCALINGS = {"none": 0, "linear": 1, "yarn": 2}
ROPE_FIELDS = (
    "rope_freq_base", "rope_freq_scale",
    "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
_DECODE = 1
_ABORTED = 2
_PARTIAL_ONLY = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_FLASH_ATTENTION = re.compile(r"Flash Attention enabled|flash_attn += enabled")
_OWN_CELLS = "Flash Attention over K/V rows enabled"
_CUDA_CACHE = re.compile(r"CUDA\d+ KV buffer size")
_OTHER_THAN_F16 = re.compile(r" [KV] \((?!f16\))\w+\): +(?!0\.00 )\d")

_AbortCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
_set_abort_callback = library.bind(
    "llama_set_abort_callback", None, ctypes.c_void_p, _AbortCallback, ctypes.c_void_p
)
_set_adapters = with_gil(lib.llama_set_adapters_lora)
_set_threads = with_gil(lib.llama_set_n_threads)
_clear = with_gil(lib.llama_batch_ext_clear)
_add_token = with_gil(lib.llama_batch_ext_add_token)
_set_position = with_gil(lib.llama_batch_ext_set_pos)
_set_output = with_gil(lib.llama_batch_ext_set_output_logits)
_logits = ctypes.cast(
    lib.llama_get_logits_ith, ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
)
_remove = with_gil(lib.llama_memory_seq_rm)
_share = with_gil(lib.llama_memory_seq_cp)
_first_position = with_gil(lib.llama_memory_seq_pos_min)


@dataclass(frozen=True, slots=True)
class Shape:
    cells: int
    # The most tokens, sequence ids and rows of logits that one step may have.
    tokens: int
    sequences: int
    outputs: int
    # Whether sliding-window layers get a window for each id, and not the whole pool.
    short_windows: bool = False


class Context:
    """`overrides` sets fields of `llama_context_params` after the spec has."""

    def __init__(self, model: Model, spec: pb.ModelSpec, shape: Shape, **overrides: object) -> None:
        self.model = model
        self.shape = shape
        params = _parameters(spec, shape)
        params.swa_full = not (shape.short_windows and model.window)
        params.n_rs_seq = snapshots(spec, model.architecture, shape.sequences, mtp=model.has_mtp_head)
        for name, value in overrides.items():
            setattr(params, name, value)
        with library.captured_log() as self.log:
            self.pointer = lib.llama_init_from_model(model.pointer, params)
        if not self.pointer:
            raise load_failure(f"a context of {shape.cells} tokens", self.log)
        self.cells: int = lib.llama_n_ctx(self.pointer)
        self.batch_limit: int = lib.llama_n_batch(self.pointer)
        # The most threads for a step of one token, and for a step of more.
        self.threads: int = lib.llama_n_threads(self.pointer)
        self.batch_threads: int = lib.llama_n_threads_batch(self.pointer)
        self._batch_tokens = 0
        # These settings promise repeatable output, and attention rounds differently with fewer threads.
        self._keeps_threads = spec.parallel == 1 and not (
            switched_on(spec.llama, "prefix_cache") or speculates(spec)
        )
        # How many tokens of the last batch `roll_back` can take out of a recurrent state.
        self.snapshots: int = lib.llama_n_rs_seq(self.pointer)
        self.feeds_mtp_head = model.has_mtp_head and (self.snapshots > 0 or not model.recurrent)
        # Slots whose state is a snapshot, until their next token is computed.
        self._rolled_back: set[int] = set()
        self.batch = lib.llama_batch_ext_init(self.pointer)
        self._memory = lib.llama_get_memory(self.pointer)
        self._position = (ctypes.c_int32 * 4)()
        self._row = ctypes.c_float * lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model.pointer))
        self._synchronize = lib.llama_synchronize if model.uses_gpu else with_gil(lib.llama_synchronize)
        log = "".join(self.log)
        self.flash_attention = bool(_FLASH_ATTENTION.search(log))
        self.reads_own_cells = reads_own_cells(log)
        self.set_adapters(None)

    def set_adapters(self, scales: Sequence[float] | None) -> None:
        """Give each adapter a scale, or with None the one in the config. Only a change costs time."""
        if count := len(self.model.adapters):
            pointers, configured = zip(*self.model.adapters, strict=True)
            adapters = (lib.llama_adapter_lora_p_ctypes * count)(*pointers)
            values = (ctypes.c_float * count)(*(scales or configured))
            _set_adapters(self.pointer, adapters, count, values)

    def add(self, slot: int, tokens: Sequence[int], position: int, outputs: int) -> int:
        """Add a run to the batch, with logits for its last `outputs`. Returns the first such row."""
        batch, holder, index = self.batch, self._position, -1
        self._rolled_back.discard(slot)
        for holder[0], token in enumerate(tokens, position):
            index = _add_token(batch, slot, token)
            if index < 0:
                raise RuntimeError(f"llama.cpp refused a token of the batch with code {index}")
            _set_position(batch, index, holder)
        self._batch_tokens += len(tokens)
        for row in range(index + 1 - outputs, index + 1):
            _set_output(batch, row, True)
        return index + 1 - outputs

    def decode(self) -> None:
        """Compute the batch and empty it."""
        if code := self._process():
            raise _decode_failure(code)

    def decode_unless(self, interrupted: Callable[[], bool]) -> bool:
        """As `decode`, but asks after each operation on the CPU. Returns false if it was aborted."""
        callback = _AbortCallback(lambda _: interrupted())
        _set_abort_callback(self.pointer, callback, None)
        try:
            # llama.cpp logs an abort as an error.
            with library.captured_log(muted=True) as log:
                code = self._process()
        finally:
            _set_abort_callback(self.pointer, _AbortCallback(), None)
        if code not in (0, _ABORTED):
            sys.stderr.writelines(log)
            raise _decode_failure(code)
        return code == 0

    @contextmanager
    def step(self, wanted: int, tokens: int = 0) -> Iterator[None]:
        """Compute inside it, with as many of the `wanted` threads as there are free cores for."""
        with governor.step(wanted, self.pointer, tokens, exact=self._keeps_threads) as threads:
            _set_threads(self.pointer, threads, threads)
            yield

    def _process(self) -> int:
        tokens = self._batch_tokens
        with self.step(self.batch_threads if tokens > 1 else self.threads, tokens):
            code: int = lib.llama_process(self.pointer, _DECODE, self.batch)
            # A GPU returns before it has finished, and steps are timed.
            self._synchronize(self.pointer)
        self.clear_batch()
        return code

    def clear_batch(self) -> None:
        _clear(self.batch)
        self._batch_tokens = 0

    def logits(self, row: int) -> Logits:
        """Return a writable view that is valid until the next decode."""
        return np.frombuffer(self._row.from_address(_logits(self.pointer, row)), np.float32)

    def truncate(self, slot: int, position: int = 0) -> bool:
        """Forget a sequence from `position` on. False when the model cannot go back there."""
        return bool(_remove(self._memory, slot, position, -1))

    def roll_back(self, slot: int, position: int) -> None:
        """Take back the rejected tokens of a draft in the last batch."""
        if not self.truncate(slot, position):
            raise RuntimeError("llama.cpp could not take back a rejected draft")
        if self.snapshots:
            self._rolled_back.add(slot)

    def _apply_snapshot(self, slot: int) -> None:
        """llama.cpp notes a rollback by sequence id, so a copy would get the state with the rejected tokens.

        Saving reads the snapshot, and restoring makes it the slot's state.
        """
        self._rolled_back.discard(slot)
        state = self.partial_state(slot)
        if state is None or not self.restore(slot, state, partial=True):
            raise RuntimeError("llama.cpp could not apply the snapshot of a recurrent state")

    def share(self, source: int, slot: int) -> None:
        """Let an empty slot hold the cells of another. No data is copied."""
        if source in self._rolled_back:
            self._apply_snapshot(source)
        _share(self._memory, source, slot, -1, -1)

    def first_position(self, slot: int) -> int:
        """Above zero once a sliding window has dropped the sequence's start."""
        return int(_first_position(self._memory, slot))

    def state_bytes(self, slot: int) -> int:
        return int(lib.llama_state_seq_get_size(self.pointer, slot))

    def save(self, slot: int, state: State) -> bool:
        """Fill a buffer of `state_bytes`."""
        return bool(lib.llama_state_seq_get_data(self.pointer, _bytes(state), len(state), slot) == len(state))

    def partial_state(self, slot: int) -> State | None:
        """Copy the part that cannot be rolled back: the recurrent state and the sliding window."""
        state = np.empty(lib.llama_state_seq_get_size_ext(self.pointer, slot, _PARTIAL_ONLY), np.uint8)
        size = lib.llama_state_seq_get_data_ext(self.pointer, _bytes(state), len(state), slot, _PARTIAL_ONLY)
        return state if 0 < size == len(state) else None

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool:
        """A partial state replaces only that part of the slot."""
        flags = _PARTIAL_ONLY if partial else 0
        return bool(lib.llama_state_seq_set_data_ext(self.pointer, _bytes(state), len(state), slot, flags))

    def close(self) -> None:
        lib.llama_batch_ext_free(self.batch)
        lib.llama_free(self.pointer)


def reads_own_cells(log: str) -> bool:
    """If not, attention runs over the whole pool, and idle cells slow every step.

    CUDA's kernel for lists of rows reads only f16, so every step converts all of a cache of another type.
    """
    return _OWN_CELLS in log and not (_CUDA_CACHE.search(log) and _OTHER_THAN_F16.search(log))


def _bytes(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _decode_failure(code: int) -> WorkerError:
    exit_if_fatal(code)
    return WorkerError(
        "internal_error",
        f"llama.cpp could not compute a batch (code {code})",
        "See the worker's log; if memory ran out, lower parameters.batch or kv_pool",
    )


def _parameters(spec: pb.ModelSpec, shape: Shape) -> Any:
    settings = spec.llama
    params = lib.llama_context_default_params()
    params.n_ctx = shape.cells
    params.n_batch = params.n_ubatch = shape.tokens
    params.n_seq_max = shape.sequences
    params.n_outputs_max = shape.outputs
    params.n_threads = spec.threads or 1
    params.n_threads_batch = count_option(spec, "threads_batch", params.n_threads)
    params.kv_unified = True
    params.offload_kqv = not settings.no_kv_offload
    params.type_k = choose("cache_type_k", settings.cache_type_k or "f16", _CACHE_TYPES)
    params.type_v = choose("cache_type_v", settings.cache_type_v or "f16", _CACHE_TYPES)
    if settings.HasField("flash_attention"):
        params.flash_attn_type = int(settings.flash_attention)
    if settings.rope_scaling:
        params.rope_scaling_type = choose("rope_scaling", settings.rope_scaling, _ROPE_SCALINGS)
    for field, value in settings.ListFields():
        if field.name in ROPE_FIELDS:
            setattr(params, field.name, value)
    return params
