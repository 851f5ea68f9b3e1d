"""BERT's tokenizer, for the texts on which llama.cpp's differs from the one that the model was trained with.

llama.cpp drops the vowels of Korean and of Indic scripts along with accents, and spells out a very long
word where BERT reads one unknown token.
"""

import unicodedata
from functools import cached_property
from typing import Final

import regex

from backends.llama.native.library import lib
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.prompt.budget import check_time

_MAX_WORD_CHARS: Final = 100
_CHECK_WORDS: Final = 128
_USUAL_UNKNOWN: Final = 100
_WORD_START: Final = "▁"
_DIFFERS: Final = regex.compile(rf"[^\t\n\r -~]|[0-9A-Za-z]{{{_MAX_WORD_CHARS + 1}}}")
_INVISIBLE: Final = regex.compile(r"[^\P{Cc}\t\n\r]|[\p{Cf}\p{Co}\ufffd]")
_ACCENTS: Final = regex.compile(r"\p{Mn}")
# Punctuation, and each Chinese character, is a word by itself.
_ALONE: Final = (
    r"\p{P}!-/:-@\[-`{-~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)
_WORDS: Final = regex.compile(rf"[{_ALONE}]|[^\s{_ALONE}]+")


class WordPiece:
    """Any thread may use it."""

    def __init__(self, model: Model, vocabulary: LlamaVocabulary) -> None:
        self._vocabulary = vocabulary
        self._lowercase = model.metadata("tokenizer.ggml.normalizer.lowercase") != "false"
        strips = model.metadata("tokenizer.ggml.normalizer.strip_accents")
        self._strips_accents = strips == "true" if strips else self._lowercase
        self._unknown = [int(model.metadata("tokenizer.ggml.unknown_token_id") or _USUAL_UNKNOWN)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        pointer, size = self._vocabulary.pointer, self._vocabulary.size
        return {lib.llama_vocab_get_text(pointer, n).decode(errors="replace"): n for n in range(size)}

    def tokenize(self, text: str) -> list[int]:
        # Only llama.cpp's tokenizer matches tokens that were added to the vocabulary.
        if not _DIFFERS.search(text) or self._vocabulary.user_tokens:
            return self._vocabulary.tokenize(text, parse_special=False)
        text = _INVISIBLE.sub("", text)
        if self._strips_accents:
            text = _ACCENTS.sub("", unicodedata.normalize("NFD", text))
        if self._lowercase:
            # BERT lowers a letter at a time, so it never writes a final sigma.
            text = text.replace("Σ", "σ").lower()
        words, tokens = _WORDS.findall(text), []
        for start in range(0, len(words), _CHECK_WORDS):
            check_time()
            tokens += [token for word in words[start : start + _CHECK_WORDS] for token in self._pieces(word)]
        return tokens

    def _pieces(self, word: str) -> list[int]:
        if len(word) > _MAX_WORD_CHARS:
            return self._unknown
        ids, tokens, mark = self._ids, [], _WORD_START
        while word:
            end = next((end for end in range(len(word), 0, -1) if mark + word[:end] in ids), 0)
            if not end:
                return self._unknown
            tokens.append(ids[mark + word[:end]])
            word, mark = word[end:], ""
        return tokens
