"""How many sequence ids, window cells and rows of logits a llama.cpp context gets.

The worker builds its context by these rules, and the gateway estimates its memory by them. A model is
`stateful` if it has recurrent or sliding-window layers: each id then costs a whole state or window.
"""

from backends.markers import DEFAULT_BATCH

# llama.cpp's limit on sequence ids.
MAX_SEQUENCES = 256
# Ids beyond `parallel`, for cached prefixes and for n > 1. On a dense model each costs only a row of logits.
SPARE_SEQUENCES = 48
MIN_OUTPUTS = 64
# llama.cpp rounds each cache up to this many cells.
CELL_STEP = 256


def sequence_ids(parallel: int, stateful: bool) -> int:
    """A stateful model has no spare ids, since its checkpoints and idle chats are kept in host RAM."""
    return min(MAX_SEQUENCES, (parallel or 1) + (0 if stateful else SPARE_SEQUENCES))


def output_rows(ids: int) -> int:
    return max(ids, MIN_OUTPUTS)


def ubatch_tokens(batch_limit: int, ids: int, has_projector: bool) -> int:
    """llama.cpp needs room for a token of every sequence, however small the steps are."""
    return max(batch_limit, output_rows(ids), DEFAULT_BATCH if has_projector else 0)


def window_cells(pool: int, window: int, ids: int, step_tokens: int) -> int:
    """The cells of each sliding-window layer: a window for each id, and one step."""
    return -(-min(pool, window * ids + step_tokens) // CELL_STEP) * CELL_STEP
