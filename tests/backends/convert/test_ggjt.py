import struct

import gguf
import numpy as np
import pytest

from tests.support.tiny_ggjt import write_twins

TEXT = "Hi the red apple, café 🦙\n"


def tensors(path):
    return {
        t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors
    }


def logits(model):
    tokens = model.tokenize(TEXT.encode())
    model.eval(tokens)
    return model.scores[: len(tokens)]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("ggjt"))


@pytest.mark.parametrize(
    "quantization", ["f16", "q4_0", "q4_1", "q5_1", "q8_0", "q2_k", "q3_k_l", "q4_k_m", "q5_k_s", "q6_k"]
)
@pytest.mark.slow
def test_the_result_computes_what_the_same_weights_do_as_gguf(quantization, tmp_path, convert, load):
    twin, old = write_twins(tmp_path, quantization)
    before = old.read_bytes(), old.stat().st_mtime_ns
    convert(old, tmp_path / "new.gguf")
    assert (old.read_bytes(), old.stat().st_mtime_ns) == before
    assert tensors(tmp_path / "new.gguf") == tensors(twin)
    new, expected = (logits(load(path, logits_all=True)) for path in (tmp_path / "new.gguf", twin))
    np.testing.assert_array_equal(new, expected)


def test_it_can_be_quantised_again(twins, tmp_path, convert, load):
    convert(twins[1], tmp_path / "new.gguf", "--quantize", "q8_0")
    assert tensors(tmp_path / "new.gguf")["blk.0.attn_q.weight"][0] == gguf.GGMLQuantizationType.Q8_0
    new, expected = (logits(load(path, logits_all=True)) for path in (tmp_path / "new.gguf", twins[0]))
    assert np.corrcoef(new.ravel(), expected.ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("start", "named"),
    [
        (b"lmgg", "an unversioned GGML file"),
        (b"fmgg" + struct.pack("<I", 1), "a GGMF file"),
        (b"tjgg" + struct.pack("<I", 1), "a GGJT v1 file"),
        (b"tjgg" + struct.pack("<I", 2), "a GGJT v2 file"),
        (b"algg", "a GGLA LoRA adapter"),
        (b"ccgg", "a GGCC file"),
        (b"GGUF", "already a GGUF file"),
        (b"<html>", "not a GGML file"),
        (b"tjgg" + struct.pack("<I", 3), "damaged or not a Llama model"),
    ],
)
def test_other_formats_are_named(start, named, tmp_path, convert):
    (source := tmp_path / "old.bin").write_bytes(start + bytes(100))
    assert named in convert(source, tmp_path / "new.gguf")["error"]["cause"]
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("kept", [0.00001, 0.001, 0.3, 0.9999])
def test_a_cut_off_file_leaves_nothing_behind(kept, twins, tmp_path, convert):
    data = twins[1].read_bytes()
    (source := tmp_path / "old.bin").write_bytes(data[: int(len(data) * kept)])
    assert convert(source, tmp_path / "new.gguf")["error"]["cause"] == f"{source} is cut off"
    assert list(tmp_path.iterdir()) == [source]


def test_the_original_is_never_the_output(twins, tmp_path, convert):
    (tmp_path / "link.gguf").symlink_to(twins[1])
    for output in (twins[1], tmp_path / "link.gguf"):
        assert "would replace the original" in convert(twins[1], output)["error"]["cause"]
    assert twins[1].read_bytes().startswith(b"tjgg")
