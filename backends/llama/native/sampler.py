"""llama.cpp's samplers, applied to a list of candidates."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from backends.llama.native.library import lib, with_gil
from backends.llama.native.vocabulary import LlamaVocabulary

# A sampler's name, as in `llama_sampler_init_NAME`, and its arguments.
Stage = tuple[str, tuple[float, ...]]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_apply = with_gil(lib.llama_sampler_apply)
_accept = with_gil(lib.llama_sampler_accept)


class Chain:
    """The last stage must select a token."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._pointer = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        weakref.finalize(self, lib.llama_sampler_free, self._pointer)
        for name, arguments in stages:
            lib.llama_sampler_chain_add(self._pointer, getattr(lib, f"llama_sampler_init_{name}")(*arguments))
        self._list = lib.llama_token_data_array()
        self._reserve(128)

    def _reserve(self, count: int) -> None:
        candidates = np.zeros(count, _CANDIDATE)
        self._ids, self._logits = candidates["id"], candidates["logit"]
        self._data = candidates.ctypes.data_as(lib.llama_token_data_p)

    def sample(self, tokens: NDArray[np.intp], logits: NDArray[np.float32]) -> int:
        count, candidates = len(tokens), self._list
        if count > len(self._ids):
            self._reserve(count)
        self._ids[:count] = tokens
        self._logits[:count] = logits
        candidates.data, candidates.size, candidates.selected, candidates.sorted = (
            self._data,
            count,
            -1,
            False,
        )
        _apply(self._pointer, ctypes.byref(candidates))
        return int(candidates.data[candidates.selected].id)


class DrySampler:
    """llama.cpp's DRY sampler, which lowers logits by the tokens that it has accepted."""

    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer
        weakref.finalize(self, lib.llama_sampler_free, pointer)

    @classmethod
    def create(
        cls,
        vocabulary: LlamaVocabulary,
        multiplier: float,
        base: float,
        allowed_length: int,
        window: int,
        breakers: tuple[str, ...],
    ) -> Self:
        texts = (ctypes.c_char_p * len(breakers))(*(text.encode(errors="replace") for text in breakers))
        return cls(
            lib.llama_sampler_init_dry(
                vocabulary.pointer, multiplier, base, allowed_length, window, texts, len(texts)
            )
        )

    def clone(self) -> Self:
        return type(self)(lib.llama_sampler_clone(self._pointer))

    def accept(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            _accept(self._pointer, token)

    def apply(self, tokens: NDArray[np.int64], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"], candidates["logit"] = tokens, logits
        data = candidates.ctypes.data_as(lib.llama_token_data_p)
        _apply(self._pointer, ctypes.byref(lib.llama_token_data_array(data, len(tokens), -1, False)))
        return candidates["logit"]
