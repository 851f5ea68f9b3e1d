"""A model's tokenizer in the benchmark's own process, without its weights."""

from functools import cache
from pathlib import Path

from backends.llama.native import library
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.protocol import worker_pb2 as pb


class Tokenizer:
    def __init__(self, weights: Path) -> None:
        with library.captured_log(muted=True):
            model = Model(str(weights), pb.ModelSpec(), dry_run=True)
        self.trained_context = model.trained_context
        self._vocabulary = LlamaVocabulary(model)

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text, parse_special=True)

    def cut(self, text: str, tokens: int) -> str:
        return b"".join(map(self._vocabulary.piece, self.encode(text)[:tokens])).decode(errors="ignore")


tokenizer = cache(Tokenizer)
