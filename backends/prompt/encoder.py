"""Rendered text to tokens, in which the only control tokens are the template's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from backends.prompt.contract import Picture, PictureCost, Vocabulary
from backends.prompt.escape import MARK, PICTURE, Escaper, restore
from backends.prompt.refusals import invalid

# Text up to this size is always counted exactly; longer text is first sampled a piece at a time.
_EXACT_CHARS: Final = 1 << 17
_SAMPLE_CHARS: Final = 1 << 15
_MARKER_SHAPE: Final = re.compile(r"<[|｜].*|.*[|｜]>|</?(think|tool_\w+)>|<(start|end)_of_\w+>|</?s>")


@dataclass(frozen=True, slots=True)
class Encoded:
    # None when the text was so far over the limit that `size` is an estimate.
    items: list[int | Picture] | None
    size: int


def guarded_tokens(vocabulary: Vocabulary, template_source: str) -> list[str]:
    """The tokens that give a chat its structure. Other user-defined tokens are ordinary words."""
    markers = [
        text
        for text in vocabulary.user_tokens
        if len(text) > 2 and text[0] in "<[]" and (text in template_source or _MARKER_SHAPE.fullmatch(text))
    ]
    return [*vocabulary.control_tokens, *markers]


class Encoder:
    def __init__(self, vocabulary: Vocabulary, escaper: Escaper) -> None:
        self._vocabulary = vocabulary
        self._escaper = escaper
        self._newline = vocabulary.tokenize("\n", parse_special=False)
        sample = vocabulary.tokenize("a", parse_special=False)
        self._adds_space = bool(sample) and vocabulary.piece(sample[0]).startswith(b" ")

    def encode(
        self,
        text: str,
        *,
        limit: int | None = None,
        before: Sequence[int] = (),
        pictures: Sequence[Picture] = (),
        picture_cost: PictureCost | None = None,
    ) -> Encoded:
        """A whole prompt. With a limit, gives up early on text that cannot come near it."""
        if limit is not None and (estimate := self.estimate_if_over(text, limit)):
            return Encoded(None, estimate)
        items: list[int | Picture] = []
        extra_cells = 0
        for index, part in enumerate(PICTURE.split(text) if pictures else [text]):
            if index % 2 == 0:
                items += self.tokens(part)
            elif picture_cost is not None:
                items.append(pictures[int(part)])
                extra_cells += picture_cost(pictures[int(part)]) - 1
        items = self.with_bos(items, before)
        return Encoded(items, len(items) + extra_cells)

    def with_bos(self, items: Sequence[int | Picture], before: Sequence[int] = ()) -> list[int | Picture]:
        """Start with exactly one BOS if the model or the template wants one."""
        bos = self._vocabulary.roles.get("bos")
        if bos is None or not self._vocabulary.adds_bos:
            return [*before, *items]
        start = 0
        while start < len(items) and items[start] == bos:
            start += 1
        return [*([] if before and before[0] == bos else [bos]), *before, *items[start:]]

    def text(self, tokens: Sequence[int]) -> str:
        data = b"".join(map(self._vocabulary.piece, tokens))
        return (data.removeprefix(b" ") if self._adds_space else data).decode(errors="replace")

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self._vocabulary.size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            cause = f"`{param}` has the token id {wrong}, but this model's ids run from 0 to {size - 1}"
            raise invalid(cause, "Use ids from this model's /v1/tokenize", param=param)

    def estimate_if_over(self, text: str, limit: int) -> int | None:
        if len(text) <= _EXACT_CHARS:
            return None
        count = 0
        for end in range(_SAMPLE_CHARS, len(text), _SAMPLE_CHARS):
            count += len(self.tokens(text[end - _SAMPLE_CHARS : end]))
            # The margin covers tokens that the cuts split.
            if count > limit * 1.05 + 64:
                return round(count * len(text) / end)
        return None

    def tokens(self, text: str) -> list[int]:
        """One pass of the tokenizer, broken only around text that spells a guarded token."""
        if MARK not in text:
            return self._vocabulary.tokenize(restore(text), parse_special=True)
        tokens: list[int] = []
        done = 0
        spans = [(0, 0), *self._escaper.find(text), (len(text), len(text))]
        for (token_start, start), (end, _) in pairwise(spans):
            gap = restore(text[start:end])
            if next(self._escaper.find(gap), None):
                tokens += self._vocabulary.tokenize(restore(text[done:start]), parse_special=True)
                tokens += self._plain(gap.lstrip() if self._eats_space(text[token_start:start]) else gap)
                done = end
        return tokens + self._vocabulary.tokenize(restore(text[done:]), parse_special=True)

    def _eats_space(self, token: str) -> bool:
        return bool(token) and len(self._vocabulary.tokenize(token + "\n", parse_special=True)) == 1

    def _plain(self, text: str) -> list[int]:
        """The tokenizer matches user-defined tokens even in plain mode, so each one is cut in two."""
        user_tokens = self._vocabulary.user_tokens
        cuts = [start + 1 for start, end in self._escaper.find(text) if text[start:end] in user_tokens]
        first, *rest = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        tokens = self._vocabulary.tokenize(first, parse_special=False)
        for piece in rest:
            tokens += self._continuation(piece)
        return tokens

    def _continuation(self, text: str) -> list[int]:
        """Tokenize without the space that SentencePiece puts before a text."""
        if self._adds_space:
            tokens = self._vocabulary.tokenize("\n" + text, parse_special=False)
            if tokens[: len(self._newline)] == self._newline:
                return tokens[len(self._newline) :]
        return self._vocabulary.tokenize(text, parse_special=False)
