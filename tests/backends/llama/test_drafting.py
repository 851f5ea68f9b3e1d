import pytest

from backends.llama.drafting import snapshots, uses_mtp
from backends.protocol import worker_pb2 as pb

ASKED = {"spec_type": "ngram-mod,draft-mtp"}


@pytest.mark.parametrize(
    ("llama", "options", "ids", "mtp", "expected"),
    [
        ({}, {}, 1, False, 3),
        ({}, {}, 2, False, 1),
        ({}, {}, 3, False, 0),
        ({}, {}, 64, False, 0),
        ({}, {}, 1, True, 2),
        ({}, {}, 2, True, 0),
        ({}, {}, 4, True, 0),
        ({"speculation": True}, {}, 4, True, 3),
        ({"embeddings": True}, {}, 1, False, 0),
        ({"speculation": True}, {}, 8, False, 3),
        ({"draft_model": "small.gguf"}, {}, 8, False, 3),
        ({}, ASKED, 16, True, 3),
        ({"n_draft": 2}, {}, 8, False, 2),
        ({"n_draft": 31}, {}, 8, False, 7),
        ({"n_draft": 0}, {}, 1, True, 0),
        ({"speculation": False, "n_draft": 2}, ASKED, 1, True, 0),
    ],
)
def test_snapshots(llama, options, ids, mtp, expected):
    spec = pb.ModelSpec(llama=llama, options=options)
    assert snapshots(spec, "qwen35", ids, mtp=mtp) == expected
    assert snapshots(spec, "mamba", ids, mtp=mtp) == snapshots(spec, "llama", ids, mtp=mtp) == 0


@pytest.mark.parametrize(
    ("architecture", "layers", "llama", "options", "expected"),
    [
        ("qwen35", 1, {}, {}, True),
        ("qwen35", 0, {}, ASKED, False),
        ("qwen35", 2, {}, ASKED, False),
        ("qwen35", 1, {}, {"spec_type": "ngram-mod"}, False),
        ("qwen35", 1, {"speculation": False}, ASKED, False),
        ("qwen35", 1, {"draft_model": "small.gguf"}, {}, False),
        ("qwen35", 1, {"embeddings": True}, {}, False),
        ("mellum", 1, {}, {}, False),
        ("mellum", 1, {}, ASKED, True),
        ("llama", 1, {}, ASKED, False),
    ],
)
def test_which_heads_are_used(architecture, layers, llama, options, expected):
    assert uses_mtp(pb.ModelSpec(llama=llama, options=options), architecture, layers) == expected
