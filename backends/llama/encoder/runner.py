"""Runs a batch of inputs through the model, and returns each one's pooled vector or score."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from backends.errors import WorkerError
from backends.llama.encoder.inputs import Row
from backends.llama.encoder.tensors import Floats, SecondText
from backends.llama.native import gguf_file
from backends.llama.native.context import Context, Shape
from backends.llama.native.failures import exit_if_fatal
from backends.llama.native.heartbeat import Heartbeat
from backends.llama.native.library import lib, with_gil
from backends.llama.native.model import Model
from backends.llama.options import choose, count_option
from backends.markers import DEFAULT_BATCH
from backends.protocol import worker_pb2 as pb

_MEAN, _CLS, _LAST, _RANK = 1, 2, 3, 4
_POOLINGS: Final = {"mean": _MEAN, "cls": _CLS, "last": _LAST}
_ENCODE, _DECODE = 0, 1
_SEQUENCES: Final = 64
# A recurrent model's state grows with the number of sequences.
_RECURRENT_SEQUENCES: Final = 4
# A step of more tokens reports progress from within, which would slow a short one.
_LONG_STEP_TOKENS: Final = 1024
_CONVERT_AGAIN: Final = "Convert the original with `llamayard pull owner/repo`"

_add_vector = with_gil(lib.llama_batch_ext_add_embd)
_set_position = with_gil(lib.llama_batch_ext_set_pos)
_set_output = with_gil(lib.llama_batch_ext_set_output_embd)


class EncoderRunner:
    """One thread at a time may use it."""

    def __init__(self, model: Model, spec: pb.ModelSpec) -> None:
        self._model = model
        self.warnings: list[str] = []
        self.context_size = spec.llama.context_size or model.trained_context
        self._pooling = self._choose_pooling(spec)
        self.ranks = self._pooling == _RANK
        self._second_text = self._read_ranking_head(spec) if self.ranks else None
        self._applies_sigmoid = model.metadata("llamayard.rerank.sigmoid") == "true"
        self.width: int = 1 if self.ranks else lib.llama_model_n_embd_out(model.pointer)
        batch = spec.llama.batch or DEFAULT_BATCH
        batch = min(batch, count_option(spec, "n_ubatch", batch))
        self._sequences = min(batch, _RECURRENT_SEQUENCES if model.recurrent else _SEQUENCES)
        # llama.cpp aborts while it plans a pooled step that its sequences cannot share evenly.
        self.batch = batch - batch % self._sequences
        self.heartbeat = Heartbeat()
        self.context = self._open(spec)
        self._memory = lib.llama_get_memory(self.context.pointer)
        self._pass = _ENCODE if lib.llama_model_has_encoder(model.pointer) else _DECODE
        self.threads: int = self.context.batch_threads
        # Whether a second context would take little memory, and run beside this one.
        self.is_light = (
            not (self._memory or model.uses_gpu) and self.context.shape.tokens <= _LONG_STEP_TOKENS
        )

    def _choose_pooling(self, spec: pb.ModelSpec) -> int:
        if spec.llama.reranking:
            return _RANK
        if "pooling" in spec.options:
            return choose("pooling, for embeddings,", spec.options["pooling"], _POOLINGS)
        declared = int(self._model.metadata(f"{self._model.architecture}.pooling_type") or 0)
        if declared in (_MEAN, _CLS, _LAST, _RANK):
            return declared
        self.warnings.append(
            "The weights name no pooling, so an embedding is the mean over its tokens; "
            "the option pooling:cls or pooling:last chooses another"
        )
        return _MEAN

    def _read_ranking_head(self, spec: pb.ModelSpec) -> SecondText | None:
        model = self._model
        names = ("cls.weight", "cls.output.weight", "token_embd.weight", "token_types.weight")
        dense, output, tokens, types = map(gguf_file.find(spec.weights, *names).get, names)
        # The head of a model that is split over several files is in a later one.
        if not (dense or output or int(model.metadata("split.count") or 1) > 1):
            raise WorkerError(
                "model_load_failed",
                f"{spec.weights} has no ranking head, so its scores would mean nothing",
                "Name a cross-encoder, such as `llamayard pull minilm-rerank`, or take out reranking",
            )
        if model.architecture == "bert" and not dense:
            self.warnings.append(f"The weights lack BERT's pooler, so scores will be wrong. {_CONVERT_AGAIN}")
        type_count = int(model.metadata("tokenizer.ggml.token_type_count") or 1)
        if not (tokens and types and type_count > 1):
            return None
        token_count = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model.pointer))
        return SecondText(tokens, token_count, types, type_count)

    def _open(self, spec: pb.ModelSpec) -> Context:
        """A causal model reads a long input in slices. Any other must have it all in one step."""
        whole = max(self.context_size + -self.context_size % self._sequences, self.batch)

        def with_steps_of(tokens: int) -> Context:
            shape = Shape(whole, tokens, self._sequences, outputs=tokens)
            is_slow = tokens > _LONG_STEP_TOKENS and not self._model.uses_gpu
            watch = {"cb_eval": self.heartbeat.callback} if is_slow else {}
            return Context(self._model, spec, shape, embeddings=True, pooling_type=self._pooling, **watch)

        if self._model.continues_text:
            context = with_steps_of(self.batch)
            if lib.llama_get_memory(context.pointer) and lib.llama_get_causal_attn(context.pointer):
                return context
            context.close()
        return with_steps_of(whole)

    def compute(self, rows: Sequence[Row], threads: int) -> Iterator[list[Floats] | None]:
        """Yield None between the slices of a long row, which must come alone, then every row's result."""
        if self._memory:
            lib.llama_memory_clear(self._memory, False)
        if len(rows[0].tokens) > self.context.shape.tokens:
            yield from self._in_slices(rows[0].tokens, threads)
            return
        for slot, row in enumerate(rows):
            self._add(slot, row)
        self._process(threads, sum(len(row.tokens) for row in rows))
        yield [self._finished(self._pooled(slot)) for slot in range(len(rows))]

    def _in_slices(self, tokens: list[int], threads: int) -> Iterator[list[Floats] | None]:
        pooled, sizes = [], []
        for start in range(0, len(tokens), self.context.shape.tokens):
            part = tokens[start : start + self.context.shape.tokens]
            self.context.add(0, part, start, len(part))
            self._process(threads, len(part))
            pooled.append(self._pooled(0))
            sizes.append(len(part))
            yield None
        if self._pooling == _MEAN:
            yield [self._finished(np.average(pooled, axis=0, weights=sizes).astype(np.float32))]
        else:
            yield [self._finished(pooled[0 if self._pooling == _CLS else -1])]

    def _add(self, slot: int, row: Row) -> None:
        if self._second_text is None or row.second_at is None:
            self.context.add(slot, row.tokens, 0, len(row.tokens))
            return
        self.context.add(slot, row.tokens[: row.second_at], 0, row.second_at)
        batch, position = self.context.batch, (ctypes.c_int32 * 4)()
        vectors = self._second_text.vectors(row.tokens[row.second_at :])
        for position[0], vector in enumerate(vectors, row.second_at):
            values = vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            index = _add_vector(batch, slot, lib.llama_embd(values, 1, len(vector)))
            if not (_set_position(batch, index, position) and _set_output(batch, index, True)):
                raise RuntimeError(f"llama.cpp refused a vector of the batch with code {index}")

    def _process(self, threads: int, tokens: int) -> None:
        with self.context.step(threads, tokens):
            code = lib.llama_process(self.context.pointer, self._pass, self.context.batch)
        self.context.clear_batch()
        exit_if_fatal(code)
        if code:
            raise WorkerError(
                "internal_error",
                f"llama.cpp could not encode a batch (code {code})",
                "See the worker's log; if memory ran out, lower context_size",
            )

    def _pooled(self, slot: int) -> Floats:
        values = lib.llama_get_embeddings_seq(self.context.pointer, slot)
        return np.frombuffer(ctypes.string_at(values, 4 * self.width), np.float32)

    def _finished(self, pooled: Floats) -> Floats:
        if self.ranks and self._applies_sigmoid:
            return np.exp(-np.logaddexp(0, -pooled), dtype=np.float32)
        return pooled
