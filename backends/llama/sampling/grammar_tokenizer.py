"""Gives llguidance the model's vocabulary, and tokenizes the text that a grammar forces."""

import ctypes
from contextvars import Context
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer

from backends.llama.native.vocabulary import LlamaVocabulary

# llguidance takes a token that starts with this byte as special, and never matches it as text.
_SPECIAL = b"\xff"
_LONGEST_PIECE_BYTES = 16
# The signature of llama_tokenize.
_Tokenize = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32),
    *(ctypes.POINTER(ctypes.c_int32), ctypes.c_int32),
    *(ctypes.c_bool, ctypes.c_bool),
)


class GrammarTokenizer:
    """Keep it for as long as any matcher made from its `tokenizer`, which calls back into it."""

    def __init__(self, vocabulary: LlamaVocabulary) -> None:
        self.vocabulary = vocabulary
        self._pieces = pieces = vocabulary.all_pieces()
        markers = (token for text, token in vocabulary.user_tokens.items() if text[:1] + text[-1:] == "<>")
        for token in {*vocabulary.control_tokens.values(), *markers}:
            pieces[token] = _SPECIAL + pieces[token]
        # SentencePiece puts a space before a text, and llguidance allows for that.
        probe = vocabulary.tokenize("a", parse_special=False)
        self._lead = b"".join(pieces[token] for token in probe).removesuffix(b"a")
        self._callback = _Tokenize(self._fill)
        self.tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=vocabulary.pointer,
            tokenize_fptr=ctypes.cast(self._callback, ctypes.c_void_p).value,
            eos_token=vocabulary.end_tokens or [vocabulary.size - 1],
            # Slices speed up masks, which are rare here, and building them holds the GIL against streams.
            slices=[],
        )

    def _fill(self, _vocabulary: int, text: int, size: int, output: Any, room: int, *_flags: bool) -> int:
        # No exception can pass through llguidance, so this runs outside the request's budget.
        tokens = Context().run(self._tokenize_exactly, ctypes.string_at(text, size))
        if len(tokens) > room:
            return -len(tokens)
        for index, token in enumerate(tokens):
            output[index] = token
        return len(tokens)

    def _tokenize_exactly(self, text: bytes) -> list[int]:
        """Use the model's tokenizer until it alters the text, and greedy matching from there.

        SentencePiece, for one, turns `▁` into a space.
        """
        tokens: list[int] = []
        wanted, done = self._lead + text, 0
        for token in self.vocabulary.tokenize(text.decode(), parse_special=False):
            if not wanted.startswith(self._pieces[token], done):
                break
            tokens.append(token)
            done += len(self._pieces[token])
        while done < len(wanted):
            candidates = (wanted[done : done + size] for size in range(_LONGEST_PIECE_BYTES, 0, -1))
            if (piece := next(filter(self._by_piece.__contains__, candidates), None)) is None:
                break
            tokens.append(self._by_piece[piece])
            done += len(piece)
        return tokens

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return dict(zip(self._pieces, range(len(self._pieces)), strict=True))
