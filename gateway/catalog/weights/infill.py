"""Whether llama.cpp will find a model's fill-in-the-middle tokens: by their keys or by their spelling."""

import re
from collections.abc import Collection, Iterator
from typing import Final

# Each role has the spellings that llama.cpp's llama-vocab.cpp looks for.
_SPELLINGS: Final = {
    "pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    "<|plamo:fim_prefix|>",
    "suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    "<|plamo:fim_suffix|>",
    "mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|> "
    "<|plamo:fim_middle|>",
}
_OLDER_KEYS: Final = {"pre": "prefix", "suf": "suffix", "mid": "middle"}
_ROLES: Final = {text.encode(): role for role, texts in _SPELLINGS.items() for text in texts.split()}
# In a header, a string follows its length, which has eight bytes with the lowest first.
_SPELT: Final = re.compile(b"\0{7}(" + b"|".join(map(re.escape, _ROLES)) + b")")
LONGEST_BYTES: Final = max(map(len, _ROLES))


def spelt_roles(strings: bytes) -> Iterator[str]:
    """The roles of the tokens in a stretch of a header's vocabulary."""
    for found in _SPELT.finditer(strings, 1):
        if strings[found.start() - 1] == len(found[1]):
            yield _ROLES[found[1]]


def can_infill(keys: Collection[str], spelt: Collection[str]) -> bool:
    return all(
        role in spelt or any(f"tokenizer.ggml.{name}_token_id" in keys for name in (f"fim_{role}", older))
        for role, older in _OLDER_KEYS.items()
    )
