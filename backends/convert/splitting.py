"""Names a byte-level tokenizer's way of splitting text, which llama.cpp knows only by name."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from backends.convert.errors import USE_A_GGUF, ConversionError

_CONTRACTIONS: Final = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD: Final = r"[^\r\n\p{L}\p{N}]?"
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return "|".join((_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join((words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


# The steps of the pre-tokenizer, and llama.cpp's name for them.
_NAMES: Final[Mapping[tuple[str, ...], str]] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_words(r"\p{N}{1,3}"),): "llama-bpe",
    (_words(r"\p{N}"),): "qwen2",
    (_cased_words("", r"\p{N}"),): "tekken",
    (_cased_words(_CONTRACTIONS + "?", r"\p{N}{1,3}"),): "gpt-4o",
}


def parts(stage: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of one stage of tokenizer.json, with its sequences flattened."""
    if stage and stage.get("type") == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from parts(inner)
    elif stage:
        yield stage


def splitting_name(tokenizer: Mapping[str, Any]) -> str:
    steps = tuple(step for part in parts(tokenizer["pre_tokenizer"]) if (step := _describe(part)))
    if steps not in _NAMES:
        raise ConversionError(
            f"tokenizer.json splits text in a way that the converter does not know: {list(steps)}", USE_A_GGUF
        )
    # The two split alike, but llama-bpe also takes a word that is in the vocabulary whole, without merging.
    if _NAMES[steps] == "llama-bpe" and tokenizer["model"].get("ignore_merges") is False:
        return "dbrx"
    return _NAMES[steps]


def _describe(part: Mapping[str, Any]) -> str | None:
    match part.get("type"):
        case "Split":
            return str(part["pattern"].get("Regex"))
        case "ByteLevel" if not part.get("use_regex", True):
            return None
        case "Digits" if not part.get("individual_digits"):
            return "Numbers"
    return str(part.get("type"))
