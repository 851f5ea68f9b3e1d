"""Which models speculate, and what memory that takes.

The worker builds its contexts by these rules and the gateway estimates by them, so this loads no native code.
"""

from typing import Final

from backends.llama.options import switched_on
from backends.protocol import worker_pb2 as pb

# llama.cpp can roll these architectures' recurrent state back, to a snapshot of an earlier token. DeepSeek 4
# is left out, since its cache has other rules for that.
_ROLLBACK_ARCHITECTURES: Final = frozenset({
    "bailingmoe3", "clover_moe", "glm5-next", "inkling2", "inkling2_loop",
    "kimi-k3", "kimi-k31", "lfm2", "lfm2moe", "lfm3", "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe",
    "qwen4exp",
})  # fmt: skip
# These architectures' MTP heads draft by default. llama.cpp has a graph for the second group's too, but it
# aborts where a graph is wrong, so a config must ask for those.
_USUAL_MTP_ARCHITECTURES: Final = frozenset({"glm4moe", "qwen35", "qwen35moe"})
_OTHER_MTP_ARCHITECTURES: Final = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm5-next", "hy_v3", "mellum",
    "nemotron_h_moe", "qwen4exp", "xing4_0",
})  # fmt: skip
MTP: Final = "draft-mtp"

# Each snapshot is one more recurrent state for each sequence id, and allows one more token in a draft.
USUAL_SNAPSHOTS, MAX_SNAPSHOTS = 3, 7
# The recurrent states that llama-server holds by default. Only a config can ask for more. It uses no MTP head
# by default, so a head's own cache takes the place of one state.
DEFAULT_STATES, DEFAULT_MTP_STATES = 4, 3
# The streams that an MTP head follows, and the tokens in one of its batches.
MTP_SEQUENCES, MTP_BATCH = 8, 128


def speculates(spec: pb.ModelSpec) -> bool:
    llama = spec.llama
    return switched_on(llama, "speculation") and not (llama.HasField("n_draft") and not llama.n_draft)


def asks_for_mtp(spec: pb.ModelSpec) -> bool:
    return MTP in spec.options.get("spec_type", "").split(",")


def loads_mtp(spec: pb.ModelSpec) -> bool:
    """Whether the config leaves room for an MTP head. A draft model takes its place."""
    llama = spec.llama
    is_wanted = asks_for_mtp(spec) or "spec_type" not in spec.options
    return is_wanted and speculates(spec) and not (llama.draft_model or llama.embeddings or llama.reranking)


def uses_mtp(spec: pb.ModelSpec, architecture: str, head_layers: int) -> bool:
    """`head_layers` is the header's `nextn_predict_layers`."""
    is_supported = architecture in _USUAL_MTP_ARCHITECTURES or (
        architecture in _OTHER_MTP_ARCHITECTURES and asks_for_mtp(spec)
    )
    return is_supported and head_layers == 1 and loads_mtp(spec)


def mtp_cells(context_size: int) -> int:
    """The KV cache of an MTP head: one context, and never less than the tokens of one step's drafts."""
    return max(context_size, 4 * MTP_BATCH)


def snapshots(spec: pb.ModelSpec, architecture: str, ids: int, *, mtp: bool) -> int:
    """llama.cpp's `n_rs_seq`, for a context with `ids` sequence ids. It holds ids * (1 + this) states."""
    llama = spec.llama
    if architecture not in _ROLLBACK_ARCHITECTURES or not speculates(spec):
        return 0
    if llama.n_draft:
        return min(llama.n_draft, MAX_SNAPSHOTS)
    if llama.speculation or llama.draft_model or "spec_type" in spec.options:
        return USUAL_SNAPSHOTS
    if llama.embeddings or llama.reranking:
        return 0
    return max(0, min(USUAL_SNAPSHOTS, (DEFAULT_MTP_STATES if mtp else DEFAULT_STATES) // ids - 1))
