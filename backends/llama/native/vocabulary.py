"""The model's tokenizer, as `backends.prompt.contract.Vocabulary` describes it."""

import ctypes
import re
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import repeat

from backends.llama.native.library import lib, with_gil
from backends.llama.native.model import Model
from backends.llama.native.windows import MIN_WINDOW_CHARS, tokenize_in_windows
from backends.prompt.budget import check_time

_UNKNOWN, _CONTROL, _USER_DEFINED = 1, 8, 16
_ROLES = ("bos", "eos", "eot", "sep", "fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep")
_BPE = 2
# Some BPE vocabularies split text with std::regex, which recurses for each character of a run of letters,
# signs or digits, and overflows the stack at about 25,000. A run of twice this length holds a whole block.
_RUN_BLOCK = 4096
_RUN = re.compile(r"[^\s!-@\[-`{-~，。]+|[\W_]+|\d+")
# With this many special tokens in one call, their quadratic cost is still below that of the text.
_MAX_SPECIAL = 512

_attributes = with_gil(lib.llama_vocab_get_attr)
_text = with_gil(lib.llama_vocab_get_text)
_piece = with_gil(lib.llama_token_to_piece)
_ends = with_gil(lib.llama_vocab_is_eog)


class LlamaVocabulary:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.pointer = lib.llama_model_get_vocab(model.pointer)
        self.size: int = lib.llama_vocab_n_tokens(self.pointer)
        self.adds_bos = bool(lib.llama_vocab_get_add_bos(self.pointer))
        roles = {role: getattr(lib, f"llama_vocab_{role}")(self.pointer) for role in _ROLES}
        self.roles: Mapping[str, int] = {
            role: token for role, token in roles.items() if 0 <= token < self.size
        }
        self._pieces: dict[int, bytes] = {}

    @cached_property
    def _special(self) -> dict[int, int]:
        """The attributes of each token that is not plain text."""
        every = map(_attributes, repeat(self.pointer), range(self.size))
        special = _UNKNOWN | _CONTROL | _USER_DEFINED
        return {token: attributes for token, attributes in enumerate(every) if attributes & special}

    def _named(self, wanted: int) -> dict[str, int]:
        tokens = (token for token, attributes in self._special.items() if attributes & wanted)
        return {
            text: token for token in tokens if (text := _text(self.pointer, token).decode(errors="replace"))
        }

    @cached_property
    def control_tokens(self) -> Mapping[str, int]:
        return self._named(_CONTROL | _UNKNOWN)

    @cached_property
    def user_tokens(self) -> Mapping[str, int]:
        return {
            text: token
            for text, token in self._named(_USER_DEFINED).items()
            if text not in self.control_tokens
        }

    @cached_property
    def longest_piece_bytes(self) -> int:
        """An upper bound: a token's spelling in the vocabulary is never shorter than its bytes."""
        return max(map(len, map(_text, repeat(self.pointer), range(self.size))))

    @cached_property
    def end_tokens(self) -> list[int]:
        return [
            token for token in sorted({*self._special, *self.roles.values()}) if self.ends_generation(token)
        ]

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """Tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = lib.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        return [tokens[index] for index in range(count.value) if 0 <= tokens[index] < self.size]

    def tokenize(self, text: str, *, parse_special: bool, add_special: bool = False) -> list[int]:
        if len(text) <= MIN_WINDOW_CHARS:
            check_time()
            return self._tokenize(text, parse_special, add_special)
        tokenize = partial(self._tokenize, parse_special=parse_special, add_special=False)
        tokens = tokenize_in_windows(text, tokenize, self._is_hard)
        markers = self._tokenize("", False, add_special)
        return [*markers[: self.adds_bos], *tokens, *markers[self.adds_bos :]]

    @cached_property
    def _special_head(self) -> re.Pattern[str]:
        heads = {text[:2] for text in (*self.control_tokens, *self.user_tokens)}
        return re.compile("|".join(map(re.escape, heads)) or "(?!)")

    def _is_hard(self, text: str) -> bool:
        if len(self._special_head.findall(text)) > _MAX_SPECIAL:
            return True
        if len(text) < 2 * _RUN_BLOCK or lib.llama_vocab_type(self.pointer) != _BPE:
            return False
        ends = range(_RUN_BLOCK, len(text) + 1, _RUN_BLOCK)
        return any(_RUN.fullmatch(text, end - _RUN_BLOCK, end) for end in ends)

    def _tokenize(self, text: str, parse_special: bool, add_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = lib.llama_tokenize(
                self.pointer, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            if not 0 <= token < self.size:
                raise IndexError(f"token {token} is outside the vocabulary")
            buffer = ctypes.create_string_buffer(-_piece(self.pointer, token, None, 0, 0, True))
            _piece(self.pointer, token, buffer, len(buffer), 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def all_pieces(self) -> list[bytes]:
        room = self.longest_piece_bytes + 8
        buffer = ctypes.create_string_buffer(room)
        view = memoryview(buffer)
        sizes = (_piece(self.pointer, token, buffer, room, 0, True) for token in range(self.size))
        return [view[:size].tobytes() for size in sizes]

    def ends_generation(self, token: int) -> bool:
        return bool(_ends(self.pointer, token))

    def chat_template(self, name: str = "") -> str | None:
        source = lib.llama_model_chat_template(self._model.pointer, name.encode() or None)
        return source.decode(errors="replace") if source else None
