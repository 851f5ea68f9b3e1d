"""The DRY penalty: it grows with the length of the repeated run that a token would continue."""

import functools
import json

from backends.llama.native.context import Logits
from backends.llama.native.sampler import DrySampler
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.tokens import Tokens, token_counts
from backends.protocol import worker_pb2 as pb

# llama-server's defaults.
_DEFAULTS = pb.Sampling(
    dry_base=1.75,
    dry_allowed_length=2,
    dry_penalty_last_n=64,
    dry_sequence_breakers=json.dumps(["\n", ":", '"', "*"]),
)
# llama.cpp allocates the whole window at the start, and scans it for each token.
MAX_WINDOW = 32_768
# Finding the breakers scans the vocabulary, so sequences copy a sampler that has already done so.
_unused_sampler = functools.lru_cache(16)(DrySampler.create)


class Dry:
    """It catches up with the sequence before each draw, so forced and drafted tokens count as any other."""

    def __init__(self, given: pb.Sampling, vocabulary: LlamaVocabulary) -> None:
        settings = pb.Sampling()
        settings.MergeFrom(_DEFAULTS)
        settings.MergeFrom(given)
        last_n = settings.dry_penalty_last_n
        self._window = MAX_WINDOW if last_n < 0 else min(last_n, MAX_WINDOW)
        self._sampler = _unused_sampler(
            vocabulary,
            settings.dry_multiplier,
            settings.dry_base,
            settings.dry_allowed_length,
            self._window,
            tuple(filter(None, json.loads(settings.dry_sequence_breakers))),
        ).clone()
        self._accepted = 0

    def penalise(self, logits: Logits, history: Tokens) -> None:
        start = max(0, len(history) - self._window)
        # The negative tokens stand for pictures.
        self._sampler.accept(token for token in history[max(start, self._accepted) :] if token >= 0)
        self._accepted = len(history)
        # Only a token in the window can continue a repeat.
        tokens, _ = token_counts(history, 0, self._window)
        logits[tokens] = self._sampler.apply(tokens, logits[tokens])
