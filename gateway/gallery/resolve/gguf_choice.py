"""Which files of a GGUF repository make one model. The rules follow llama.cpp's common/download.cpp."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from gateway.catalog.weights.gguf import plain_stem, split_parts

DEFAULT_TAGS: Final = ("q4_k_m", "q8_0")
# Among files with equally many bits, the first of these.
_PREFERRED: Final = ("q4_k_s", "q4_0", "mxfp4", "q5_k_m", "q6_k", "f16", "bf16")
_QUANTIZATION: Final = re.compile(
    r"(?<![a-z0-9])(?:ud-)?([it]?q\d(?:_[a-z0-9]+)*|b?fp?(?:16|32)|(?:mx|nv)fp4\w*)"
)
# In lower case only: `Qwen-MTP-Q4_K_M.gguf` is a whole model that includes its MTP head.
_DRAFTER: Final = re.compile(r"(?:mtp|dflash|eagle3|dspark)-[^/]*$|(?:^|/)(?i:mtp|dflash|eagle3|dspark)/")


@dataclass(frozen=True)
class Choice:
    # Every part of a split file, in order, even one that the listing lacks.
    parts: tuple[str, ...]
    projector: str = ""


def choose(names: Iterable[str], tag: str = "") -> Choice | None:
    """The model that `tag`, a quantisation or a file's name, means among these paths."""
    names, tag = list(names), tag.lower()
    # Only its own name selects a file that looks like a drafter.
    named = [name for name in _ggufs(names) if Path(name).name.lower() == tag]
    model = next(iter(named), None) or _best_model(models(names), tag)
    if model is None:
        return None
    return Choice(tuple(map(str, split_parts(Path(model)))), projector(names, model))


def models(names: Iterable[str]) -> list[str]:
    """The first part of each model, without projectors, importance matrices and drafters."""
    return [
        name
        for name in _ggufs(names)
        if not re.search(r"mmproj|imatrix[^-]*$", Path(name).name.lower()) and not _DRAFTER.search(name)
    ]


def projector(names: Iterable[str], model: str) -> str:
    """The projector in the model's folder or the nearest above it, with the closest number of bits."""
    folders = list(Path(model).parents)

    def distance(name: str) -> tuple[object, ...]:
        return (
            folders.index(Path(name).parent),
            _base_name(name) != _base_name(model),
            abs(_bits(name) - _bits(model)),
            _preference(name),
        )

    found = [
        name for name in _ggufs(names) if "mmproj" in Path(name).name.lower() and Path(name).parent in folders
    ]
    return min(found, key=distance, default="")


def quantization(name: str) -> str:
    """As the path spells it, in lower case, or ""."""
    found = _QUANTIZATION.findall(name.lower())
    return str(found[-1]).replace("fp16", "f16").replace("fp32", "f32") if found else ""


def _best_model(names: list[str], tag: str) -> str | None:
    for wanted in [tag] if tag else DEFAULT_TAGS:
        # A whole token, so that Q4_K is not Q4_K_M, and F16 is not BF16.
        token = re.compile(rf"(?:^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        exact = (name for name in names if quantization(name) == wanted)
        if found := next(exact, None) or next(filter(token.search, names), None):
            return found
    if tag:
        return None

    # llama.cpp takes the first file here, which is often the BF16 one.
    def rank(name: str) -> tuple[object, ...]:
        bits = _bits(name)
        return not bits, bits > 8, bits < 4, abs(bits - 4), _preference(name)

    return min(names, key=rank, default=None)


def _ggufs(names: Iterable[str]) -> list[str]:
    """First parts only. The shortest come first, since a longer name marks a variant."""
    found = (
        name for name in names if name.lower().endswith(".gguf") and split_parts(Path(name))[0] == Path(name)
    )
    return sorted(found, key=lambda name: (len(name), name))


def _bits(name: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", quantization(name))) else 0


def _preference(name: str) -> int:
    return _PREFERRED.index(found) if (found := quantization(name)) in _PREFERRED else len(_PREFERRED)


def _base_name(name: str) -> str:
    """What a model's name and its projector's have in common."""
    return re.sub(r"mmproj|[\W_]", "", _QUANTIZATION.sub("", plain_stem(Path(name)).lower()))
