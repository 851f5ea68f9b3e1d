"""How many sequence ids, window cells and rows of logits a llama.cpp context gets, and their defaults.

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
# The default `parallel`. Where an id costs more than `CHEAP_SEQUENCE_BYTES`, it is llama-server's.
PARALLEL, COSTLY_PARALLEL = 16, 4
CHEAP_SEQUENCE_BYTES = 256 << 10
# The RAM and disk tiers of the prefix cache aim to hold at least this many chats.
SAVED_CHATS = 8
MIN_RAM_CACHE_BYTES, MAX_RAM_CACHE_BYTES = 256 << 20, 8 << 30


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


def is_costly(sequence_bytes: float) -> bool:
    return sequence_bytes > CHEAP_SEQUENCE_BYTES


def default_parallel(sequence_bytes: float) -> int:
    """`sequence_bytes` is what one id costs: a window of cells, and a recurrent state."""
    return COSTLY_PARALLEL if is_costly(sequence_bytes) else PARALLEL


def affordable_parallel(parallel: int, sequence_bytes: float, weights_bytes: int, memory_bytes: int) -> int:
    """Lower a default `parallel` until its ids take at most half of what the weights leave of the memory."""
    # Weights that fill a GPU are partly left in RAM, so some of its memory always counts as spare.
    spare_bytes = max(memory_bytes - weights_bytes, memory_bytes / 8)
    return max(1, min(parallel, int(spare_bytes / 2 / sequence_bytes))) if sequence_bytes else parallel


def default_ram_cache_bytes(sequence_bytes: float, context_bytes: float) -> int:
    """A stateful model keeps few chats in its pool, so RAM holds several, with two checkpoints each."""
    wanted = SAVED_CHATS * (context_bytes + 3 * sequence_bytes) if sequence_bytes else 0
    return int(min(max(wanted, MIN_RAM_CACHE_BYTES), MAX_RAM_CACHE_BYTES))
