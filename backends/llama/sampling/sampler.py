"""Samples one sequence's tokens. Work on the whole vocabulary stays in numpy and in llama.cpp."""

import secrets
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from backends.llama.native.context import Logits
from backends.llama.native.sampler import Chain, Stage
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.sampling.dry import Dry
from backends.llama.tokens import Tokens, token_counts
from backends.markers import SAMPLER_ORDER
from backends.protocol import worker_pb2 as pb

DEFAULT_REPEAT_LAST_N = 64
# llama.cpp reads the largest 32-bit seed as "random".
_SEEDS = 0xFFFFFFFF
_GROUP = 64


class TokenFilter(Protocol):
    def allows(self, token: int) -> bool: ...

    def mask(self) -> NDArray[np.bool_]: ...


def likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """The `count` likeliest tokens and maybe a few more, in no order. Far cheaper than sorting."""
    groups = len(logits) // _GROUP
    if not 0 < count <= groups:
        return np.flatnonzero(logits > -np.inf)
    peaks = logits[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0)
    peaks.partition(groups - count)
    floor = peaks[groups - count]
    return np.flatnonzero(logits >= floor if floor > -np.inf else logits > floor)


class Sampler:
    def __init__(self, settings: pb.Sampling, vocabulary: LlamaVocabulary, index: int, prompt_tokens: int):
        self._prompt_tokens = prompt_tokens
        self._top_k = settings.top_k if _starts_with_top_k(settings) else 0
        self.is_greedy = _value(settings, "temperature", 1) <= 0 or self._top_k == 1
        self._has_state = bool(settings.mirostat) and not self.is_greedy
        is_seeded = settings.HasField("seed") and settings.seed != -1
        self.is_repeatable = is_seeded or self.is_greedy
        seed = (settings.seed + index * 0x9E3779B9) % _SEEDS if is_seeded else secrets.randbelow(_SEEDS)
        self._chain = None if self.is_greedy else Chain(_stages(settings, seed, vocabulary))

        banned = [*vocabulary.suppressed_tokens, *(vocabulary.end_tokens if settings.ignore_eos else ())]
        bias = {**settings.logit_bias, **dict.fromkeys(banned, -np.inf)}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._repeat = settings.repeat_penalty or 1.0
        self._frequency, self._presence = settings.frequency_penalty, settings.presence_penalty
        self._last_n = settings.repeat_last_n if settings.HasField("repeat_last_n") else None
        self._dry = Dry(settings, vocabulary) if settings.dry_multiplier else None
        self._adjusts = bool(bias or self._repeat != 1 or self._frequency or self._presence or self._dry)

    def sample(self, logits: Logits, history: Tokens, grammar: TokenFilter | None) -> int:
        """Leaves `logits` as they are. A mask is built only when the grammar refuses the first sample."""
        adjusted = self._adjusted(logits, history) if self._adjusts else logits
        if grammar is None:
            return self._draw(adjusted)
        # Mirostat learns from each draw, so it cannot draw a token that may be refused.
        if not self._has_state and grammar.allows(token := self._draw(adjusted)):
            return token
        allowed = np.flatnonzero(grammar.mask())
        candidates = adjusted[allowed]
        # If every token that the grammar allows is banned, the grammar wins.
        return self._draw(candidates if candidates.max() > -np.inf else logits[allowed], allowed)

    def _draw(self, logits: Logits, tokens: NDArray[np.intp] | None = None) -> int:
        if self._chain is None or not len(few := likeliest(logits, self._top_k)):
            index = int(logits.argmax())
        else:
            index = self._chain.sample(few, logits[few])
        return index if tokens is None else int(tokens[index])

    def _adjusted(self, logits: Logits, history: Tokens) -> Logits:
        logits = logits.copy()
        logits[self._biased] += self._bias
        if self._repeat != 1:
            last_n = DEFAULT_REPEAT_LAST_N if self._last_n is None else self._last_n
            seen, _ = token_counts(history, 0, last_n)
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._repeat, self._repeat)
        if self._frequency or self._presence:
            # As OpenAI defines them, these count the reply alone.
            seen, counts = token_counts(
                history, self._prompt_tokens, -1 if self._last_n is None else self._last_n
            )
            logits[seen] -= counts * self._frequency + self._presence
        if self._dry:
            self._dry.penalise(logits, history)
        return logits


def _value(settings: pb.Sampling, name: str, default: float) -> float:
    return float(getattr(settings, name)) if settings.HasField(name) else default  # type: ignore[arg-type]


def _starts_with_top_k(settings: pb.Sampling) -> bool:
    """If it does, the chain needs only the likeliest tokens. Temperature and `min_p` commute with it."""
    cuts = (name for name in settings.samplers if name not in ("temperature", "min_p"))
    return not settings.mirostat and next(cuts, "top_k") == "top_k"


def _stages(settings: pb.Sampling, seed: int, vocabulary: LlamaVocabulary) -> Sequence[Stage]:
    """The sampler chain, in llama.cpp's own order unless the request gives another."""
    temperature: Stage = ("temp", (max(_value(settings, "temperature", 1), 1e-6),))
    target = (_value(settings, "mirostat_tau", 5), _value(settings, "mirostat_eta", 0.1))
    if settings.mirostat == 1:
        return temperature, ("mirostat", (vocabulary.size, seed, *target, 100))
    if settings.mirostat:
        return temperature, ("mirostat_v2", (seed, *target))
    stages: dict[str, Stage] = {
        "top_k": ("top_k", (settings.top_k,)),
        "typ_p": ("typical", (settings.typical_p or 1, 1)),
        "top_p": ("top_p", (_value(settings, "top_p", 1), 1)),
        "min_p": ("min_p", (settings.min_p, 1)),
        "temperature": temperature,
    }
    if settings.xtc_probability:
        # With the seed of the final draw, whether it acts would go together with what is drawn.
        threshold, own_seed = _value(settings, "xtc_threshold", 0.1), (seed + _SEEDS // 2) % _SEEDS
        stages["xtc"] = ("xtc", (settings.xtc_probability, threshold, 1, own_seed))
    if settings.infill:
        stages["infill"] = ("infill", (vocabulary.pointer,))
    order = settings.samplers or SAMPLER_ORDER
    return *(stages[name] for name in order if name in stages), ("dist", (seed,))
