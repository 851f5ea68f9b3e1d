"""The context of a model's multi-token prediction (MTP) head, and the hidden states that it reads."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from backends.llama.drafting import MTP_BATCH, MTP_SEQUENCES, mtp_cells
from backends.llama.native.context import Context, Shape
from backends.llama.native.library import lib, with_gil
from backends.markers import DEFAULT_CONTEXT
from backends.protocol import worker_pb2 as pb

# The output of a model's last layer, with a row for each token.
Hidden = NDArray[np.float32]

_set_state = with_gil(lib.llama_batch_ext_set_embd_state)
_hidden_state = with_gil(lib.llama_get_embeddings_nextn_ith)


class HeadContext(Context):
    """It has a KV cache of one context's length for the head's layer, and shares the weights of `target`."""

    def __init__(self, target: Context, spec: pb.ModelSpec) -> None:
        cells = mtp_cells(spec.llama.context_size or DEFAULT_CONTEXT)
        super().__init__(
            target.model,
            spec,
            Shape(cells, MTP_BATCH, MTP_SEQUENCES, MTP_SEQUENCES),
            ctx_type=lib.LLAMA_CONTEXT_TYPE_MTP,
            ctx_other=target.pointer,
            n_rs_seq=0,
            swa_full=True,
        )
        self.width: int = lib.llama_model_n_embd_out(target.model.pointer)
        self._target = target
        # The model gives a hidden state for every token, and the head only for those with logits.
        lib.llama_set_embeddings_nextn(target.pointer, True, False)
        lib.llama_set_embeddings_nextn(self.pointer, True, True)

    def warm_up(self) -> None:
        """Compute one token, so that a faulty kernel fails the load and not a reply."""
        self.add_paired(0, [0], np.ones((1, self.width), np.float32), 0, 1)
        self.decode()
        self.truncate(0)

    def add_paired(
        self, slot: int, tokens: Sequence[int], before: Hidden, position: int, outputs: int
    ) -> int:
        """As `add`, with the hidden state of the token before each. Returns the last token's row."""
        end = self.add(slot, tokens, position, outputs) + outputs
        for row, state in zip(range(end - len(tokens), end), before, strict=True):
            data = state.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            if not _set_state(self.batch, row, lib.llama_embd(data, 1, self.width)):
                raise RuntimeError("llama.cpp refused a hidden state for the MTP head")
        return end - 1

    def target_states(self, row: int, count: int) -> Hidden:
        """A copy of the model's hidden states, for `count` tokens of its last batch from `row` on."""
        return self._states(self._target, row, count)

    def own_state(self, row: int) -> Hidden:
        """The head's guess at the hidden state of a token with logits, as one row."""
        return self._states(self, row, 1)

    def _states(self, context: Context, row: int, count: int) -> Hidden:
        return np.ctypeslib.as_array(_hidden_state(context.pointer, row), (count, self.width)).copy()
