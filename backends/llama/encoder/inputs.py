"""A request's texts as the token sequences that the model reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from backends.errors import WorkerError
from backends.llama.encoder.wordpiece import WordPiece
from backends.llama.native.library import lib
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.protocol import worker_pb2 as pb

_WORDPIECE: Final = 3
# Text up to this size is counted exactly. Of a longer one, only enough is read to know that it is too long.
_EXACT_CHARS: Final = 1 << 16
# Cutting a text may split its last word into more tokens than the whole word has.
_CUT_MARGIN: Final = 128
_FIELDS: Final = re.compile(r"\{query\}|\{document\}")


@dataclass(frozen=True, slots=True)
class Row:
    tokens: list[int]
    # Where the second text of a pair starts, for a model that is told so.
    second_at: int | None = None
    trimmed: int = 0


@dataclass(frozen=True, slots=True)
class _Text:
    tokens: list[int]
    # The whole text's count, which is an estimate when `tokens` is only its start.
    count: int


class InputBuilder:
    """Adds the model's markers, and holds each input to `limit` tokens. Any thread may use it."""

    def __init__(self, model: Model, vocabulary: LlamaVocabulary, name: str, limit: int) -> None:
        self._vocabulary, self._name, self._limit = vocabulary, name, limit
        self._is_bert: bool = lib.llama_vocab_type(vocabulary.pointer) == _WORDPIECE
        plain = partial(vocabulary.tokenize, parse_special=False)
        self._tokenize = WordPiece(model, vocabulary).tokenize if self._is_bert else plain
        markers = vocabulary.tokenize("", parse_special=False, add_special=True)
        opens = self._is_bert or vocabulary.adds_bos
        self._start, self._end = markers[:opens], markers[opens:]
        self._pair = self._pair_markers()

    def _pair_markers(self) -> list[list[int]]:
        """What stands before, between and after a query and its document."""
        vocabulary = self._vocabulary
        template = vocabulary.chat_template("rerank") or ""
        if _FIELDS.findall(template) == ["{query}", "{document}"]:
            return [vocabulary.tokenize(part, parse_special=True) for part in _FIELDS.split(template)]
        doubles = not self._is_bert and lib.llama_vocab_get_add_sep(vocabulary.pointer)
        separator = [vocabulary.roles["sep"]] if doubles and "sep" in vocabulary.roles else []
        return [self._start, self._end + separator, self._end]

    def texts(self, job: pb.Embed) -> Iterator[Row]:
        start, end = self._start, self._end
        room = self._limit - len(start) - len(end)
        for index, item in enumerate(job.inputs):
            text = self._given(item.tokens, index) if item.tokens else self._read(item.text)
            if text.count > room and not (job.truncate and room > 0):
                raise self._too_long(f"input[{index}]", "input", [text], len(start) + len(end))
            if not (tokens := [*start, *text.tokens[:room], *end]):
                raise WorkerError("invalid_request", f"input[{index}] has no tokens", "Leave it out", "input")
            yield Row(tokens, trimmed=max(0, text.count - room))

    def pairs(self, job: pb.Rerank) -> Iterator[Row]:
        start, middle, end = self._pair
        markers = len(start) + len(middle) + len(end)
        room, query = self._limit - markers, self._read(job.query)
        for index, document in enumerate(map(self._read, job.documents)):
            excess = max(0, query.count + document.count - room)
            if excess and not (job.truncate and room > 1):
                what = f"The query with documents[{index}]"
                raise self._too_long(what, "documents", [query, document], markers)
            # As in transformers, the longer text is cut first.
            half = (room + (query.count > document.count)) // 2
            kept = query.tokens[: max(half, room - document.count)]
            first = [*start, *kept, *middle]
            second = [*document.tokens[: room - len(kept)], *end]
            yield Row(first + second, len(first) if self._is_bert else None, excess)

    def _read(self, text: str) -> _Text:
        chars = _EXACT_CHARS
        while True:
            tokens = self._tokenize(text[:chars])
            if chars >= len(text):
                return _Text(tokens, len(tokens))
            if len(tokens) > self._limit + _CUT_MARGIN:
                return _Text(tokens, len(tokens) * len(text) // chars + 1)
            chars *= 4

    def _given(self, ids: Sequence[int], index: int) -> _Text:
        """A token array may come with the model's markers or without."""
        tokens, size = list(ids), self._vocabulary.size
        if (wrong := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise WorkerError(
                "invalid_request",
                f"input[{index}] has the token id {wrong}, but this model's ids run from 0 to {size - 1}",
                "Send text, or ids from this model's /v1/tokenize. "
                "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False",
                "input",
            )
        if tokens[: len(self._start)] == self._start:
            del tokens[: len(self._start)]
        if self._end and tokens[-len(self._end) :] == self._end:
            del tokens[-len(self._end) :]
        return _Text(tokens, len(tokens))

    def _too_long(self, what: str, param: str, texts: list[_Text], markers: int) -> WorkerError:
        about = "" if all(text.count == len(text.tokens) for text in texts) else "about "
        count = markers + sum(text.count for text in texts)
        return WorkerError(
            "context_length_exceeded",
            f"{what} is {about}{count} tokens but {self._name!r} holds {self._limit}",
            'Shorten or split it, or send "truncate": true to cut it',
            param,
        )
