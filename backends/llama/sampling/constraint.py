"""Constrained decoding: holds a reply to a grammar, with llguidance."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from backends.errors import WorkerError
from backends.llama.sampling.grammar_tokenizer import GrammarTokenizer
from backends.prompt.grammar_rules import SpecialTokens

T = TypeVar("T")

# Every stream waits while a grammar is followed. A request may take this much CPU time in a burst.
BURST_S = 1.0
# Each of its tokens earns some back: enough for an ordinary mask, which visits the whole vocabulary.
TOKEN_S, TOKEN_S_PER_ENTRY = 0.01, 2e-7
# The parts of an error that quote the generated grammar, which the client never wrote.
_SOURCE = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*|<non-verbose/>", re.DOTALL)


class Allowance:
    """The time that is left for one request's grammar. llguidance limits only each single call."""

    def __init__(self, vocabulary_size: int) -> None:
        self._left_s = BURST_S
        self._token_s = TOKEN_S + TOKEN_S_PER_ENTRY * vocabulary_size

    @property
    def is_spent(self) -> bool:
        return self._left_s < 0

    def earn(self) -> None:
        if not self.is_spent:
            self._left_s = min(BURST_S, self._left_s + self._token_s)

    def spend(self, work: Callable[..., T], *arguments: object) -> T:
        started = time.thread_time()
        result = work(*arguments)
        self._left_s -= time.thread_time() - started
        return result


class Constraint:
    """One sequence's state in its grammar."""

    def __init__(
        self, matcher: LLMatcher, grammar_tokenizer: GrammarTokenizer, param: str, allowance: Allowance
    ) -> None:
        self._matcher = matcher
        self._grammar_tokenizer = grammar_tokenizer
        self._param = param
        self._allowance = allowance

    @property
    def is_complete(self) -> bool:
        """Nothing but the end may follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        if self._grammar_tokenizer.vocabulary.ends_generation(token):
            return self._matcher.is_accepting()
        return self.allowed_length([token]) == 1

    def allowed_length(self, tokens: list[int]) -> int:
        return self._allowance.spend(self._matcher.validate_tokens, tokens)

    def mask(self) -> NDArray[np.bool_]:
        self._check()
        bits = np.frombuffer(self._allowance.spend(self._matcher.compute_bitmask), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._grammar_tokenizer.vocabulary.size, bitorder="little").view(
            np.bool_
        )

    def consume(self, token: int) -> None:
        self._allowance.earn()
        self._allowance.spend(self._matcher.consume_token, token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        self._check()
        return self._allowance.spend(self._matcher.compute_ff_tokens)

    @property
    def _has_failed(self) -> bool:
        return self._matcher.is_error() or self._allowance.is_spent

    def _check(self) -> None:
        if self._has_failed:
            problem = problem_of(self._matcher) or "it takes too long for each token"
            cause = f"The grammar from `{self._param}` could not be followed: {problem}"
            raise WorkerError("invalid_request", cause, "Simplify it", self._param)


class LazyConstraint(Constraint):
    """Holds one call that the model has opened. If it cannot, the call goes on freely: that is no error."""

    @property
    def is_complete(self) -> bool:
        return False

    @property
    def is_over(self) -> bool:
        return self._has_failed or self._matcher.is_accepting()

    def mask(self) -> NDArray[np.bool_]:
        mask = super().mask()
        return np.ones_like(mask) if self._matcher.is_error() else mask

    def _check(self) -> None:
        pass


class LazyGrammar:
    """The compiled grammar of a call, which all the sequences of a request share."""

    def __init__(
        self, matcher: LLMatcher, grammar_tokenizer: GrammarTokenizer, special: SpecialTokens
    ) -> None:
        self._matcher = matcher
        self._grammar_tokenizer = grammar_tokenizer
        self._special = special
        self._allowance = Allowance(grammar_tokenizer.vocabulary.size)

    def open(self, written: str) -> LazyConstraint | None:
        """The constraint on the rest of a call, unless what is `written` has already left the grammar."""
        if self._allowance.is_spent:
            return None
        matcher = self._allowance.spend(self._matcher.deep_copy)
        constraint = LazyConstraint(matcher, self._grammar_tokenizer, "tools", self._allowance)
        tokenize = self._grammar_tokenizer.tokenizer.greedy_tokenize
        for part in self._special.split(written):
            for token in [part] if isinstance(part, int) else tokenize(part):
                constraint.consume(token)
        return None if constraint.is_over else constraint


def problem_of(matcher: LLMatcher) -> str:
    return " ".join(_SOURCE.sub("", matcher.get_error()).split())[:400].rstrip(".")
