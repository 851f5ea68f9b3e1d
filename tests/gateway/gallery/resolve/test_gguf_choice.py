import random

import pytest

from gateway.gallery.resolve.gguf_choice import Choice, choose

NAMES = [f"Qwen3-4B-{tag}.gguf" for tag in ("BF16", "F16", "Q4_K", "Q4_K_M", "UD-Q4_K_XL", "IQ4_XS", "Q8_0")]


def chosen(names, tag=""):
    """The same in any order of the listing."""
    names = [f"{name}.gguf" for name in names.split()]
    (choice,) = {choose(random.Random(seed).sample(names, len(names)), tag) for seed in range(6)}
    return choice and (choice.parts[0].removesuffix(".gguf"), choice.projector.removesuffix(".gguf"))


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", "Q4_K_M"),
        ("Q4_K", "Q4_K"),
        ("f16", "F16"),
        ("q4_k_xl", "UD-Q4_K_XL"),
        ("ud-q4_k_xl", "UD-Q4_K_XL"),
        ("qwen3-4b-bf16.gguf", "BF16"),
        ("q4_xs", None),
        ("q2_k", None),
    ],
)
def test_a_tag_means_one_file(tag, expected):
    assert choose(NAMES, tag) == (expected and Choice((f"Qwen3-4B-{expected}.gguf",)))


@pytest.mark.parametrize(
    ("names", "model"),
    [
        ("m-BF16 m-Q4_0 m-Q8_0", "m-Q8_0"),
        ("m-BF16 m-UD-Q4_K_XL m-IQ2_M m-Q6_K", "m-UD-Q4_K_XL"),
        ("m-BF16 m-IQ1_S m-Q3_K_M", "m-Q3_K_M"),
        ("m-BF16 m-NVFP4", "m-NVFP4"),
        ("m-F32 m-BF16 m-F16", "m-F16"),
        ("m imatrix m.imatrix", "m"),
        ("gpt-oss-MXFP4 eagle3-gpt-oss-Q8_0 eagle3-gpt-oss-BF16", "gpt-oss-MXFP4"),
        (
            "a-long-name-Q4_K_M mtp-a-Q4_K_M dflash-a-Q4_K_M dspark-a-Q4_K_M MTP/a-Q4_K_M",
            "a-long-name-Q4_K_M",
        ),
        ("Qwen-MTP-Q4_K_M", "Qwen-MTP-Q4_K_M"),
    ],
)
def test_the_default_model(names, model):
    assert chosen(names) == (model, "")


def test_only_its_own_name_selects_a_drafter():
    assert chosen("m-BF16 mtp-m-Q4_0 mmproj-m-Q4_0", "q4_0") is None
    assert chosen("mtp-m-Q4_0") is None
    assert chosen("m-BF16 mtp-m-Q4_0", "mtp-m-Q4_0.gguf") == ("mtp-m-Q4_0", "")


@pytest.mark.parametrize(
    ("names", "tag", "projector"),
    [
        ("m-Q4_0 mmproj-m-BF16 mmproj-m-Q8_0", "", "mmproj-m-Q8_0"),
        ("m-BF16 mmproj-m-BF16 mmproj-m-Q8_0", "", "mmproj-m-BF16"),
        ("m-Q4_0 mmproj-BF16 mmproj-F16 mmproj-F32", "", "mmproj-F16"),
        ("7b/m-Q4_0 7b/mmproj-F32 13b/mmproj-Q4_0 mmproj-Q4_0", "", "7b/mmproj-F32"),
        ("Q4_0/m-Q4_0 mmproj-F16", "", "mmproj-F16"),
        ("m-Q4_0 other/mmproj-F16", "", ""),
        ("m-2b-Q4_0 m-12b-Q4_0 mmproj-m-2b-F16 mmproj-m-12b-F16", "m-12b-q4_0.gguf", "mmproj-m-12b-F16"),
    ],
)
def test_the_projector_belongs_to_the_model(names, tag, projector):
    assert chosen(names, tag)[1] == projector
