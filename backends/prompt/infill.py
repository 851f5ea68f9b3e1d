"""Fill in the middle: the prompt for a gap in a text, after any chunks of other files."""

from collections.abc import Sequence
from typing import Final

from backends.prompt.contract import Vocabulary
from backends.prompt.encoder import Encoded, Encoder
from backends.prompt.escape import Escaper
from backends.prompt.trimming import cut_middle
from backends.protocol import worker_pb2 as pb

_ROLES: Final = ("fim_pre", "fim_suf", "fim_mid")
# The request names neither the repository nor the file with the gap, so these stand in.
_REPOSITORY, _CURRENT_FILE = "project", "filename"
# Comes before each chunk if the model has no token for that.
_PLAIN_SEPARATOR: Final = "\n\n--- snippet ---\n\n"


class Infill:
    def __init__(self, vocabulary: Vocabulary, encoder: Encoder, escaper: Escaper) -> None:
        self._roles, self._encoder, self._escaper = vocabulary.roles, encoder, escaper
        self.is_supported = all(role in self._roles for role in _ROLES)

    def fit(self, completion: pb.Completion, limit: int, target: int | None) -> tuple[Encoded, int]:
        """The prompt and the number of tokens dropped. Trimming to `target` keeps what is nearest the gap."""
        texts = [self._escaper.text(text) for text in (completion.prompt.text, completion.suffix)]
        if target is None and (estimate := self._encoder.estimate_if_over("".join(texts), limit)):
            return Encoded(None, estimate), 0
        before = list(completion.prompt.tokens) or self._encoder.tokens(texts[0])
        after = self._encoder.tokens(texts[1])
        extra: list[int] = []
        dropped = 0
        if completion.HasField("repository"):
            # The chunks' share does not depend on the gap, so that they stay cached as the cursor moves.
            room = None if target is None else min(limit // 2, target * 3 // 4)
            extra, dropped = self._extra(completion.repository.chunks, room)
            # An editor's text is always an excerpt, so it gives way to the reply too.
            limit = limit if target is None else target
        opening, gap, middle = (self._roles[role] for role in _ROLES)
        whole = items = self._encoder.with_bos([*extra, opening, *before, gap, *after, middle])
        if target is not None and len(whole) > limit:
            room = max(target - (len(whole) - len(before) - len(after)), 0)
            after = after[: max(room // 4, room - len(before))]
            before = cut_middle(before, 0, room - len(after))
            items = self._encoder.with_bos([*extra, opening, *before, gap, *after, middle])
        return Encoded(items, len(items)), dropped + len(whole) - len(items)

    def _extra(self, chunks: Sequence[pb.FileChunk], room: int | None) -> tuple[list[int], int]:
        """Qwen2.5-Coder's repository pattern with the last chunks that fit, and the tokens of the others."""
        encoded = [self._chunk(chunk) for chunk in chunks]
        size = kept_size = sum(map(len, encoded))
        first = 0
        while room is not None and kept_size > room:
            kept_size -= len(encoded[first])
            first += 1
        kept = [token for chunk in encoded[first:] for token in chunk]
        tokens = [*self._heading("fim_rep", _REPOSITORY), *kept, *self._heading("fim_sep", _CURRENT_FILE)]
        return tokens, size - kept_size

    def _chunk(self, chunk: pb.FileChunk) -> list[int]:
        heading = self._heading("fim_sep", chunk.filename) or self._tokens(_PLAIN_SEPARATOR)
        return heading + self._tokens(chunk.text)

    def _heading(self, role: str, name: str) -> list[int]:
        return [self._roles[role], *self._tokens(f"{name}\n")] if role in self._roles else []

    def _tokens(self, text: str) -> list[int]:
        return self._encoder.tokens(self._escaper.text(text))
