"""Log probabilities as the model gives them, before any bias, penalty or grammar."""

from collections.abc import Callable

import numpy as np

from backends.llama.native.context import Logits
from backends.llama.sampling.sampler import likeliest
from backends.protocol import worker_pb2 as pb


def describe(logits: Logits, token: int, alternatives: int, piece: Callable[[int], bytes]) -> pb.TokenLogprob:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum()))
    entry = pb.TokenLogprob(token=token, piece=piece(token), logprob=min(0, float(logits[token]) - total))
    if alternatives:
        few = likeliest(logits, alternatives)
        for other in few[np.argsort(-logits[few], kind="stable")[:alternatives]].tolist():
            entry.alternatives.add(
                token=other, piece=piece(other), logprob=min(0, float(logits[other]) - total)
            )
    return entry
