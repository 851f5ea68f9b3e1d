"""Constrained decoding: holds a reply to a grammar, with llguidance."""

import functools
import hashlib
import re
import threading

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from backends.errors import WorkerError
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.sampling.grammar_tokenizer import GrammarTokenizer
from backends.prompt.grammar_rules import SpecialTokens

CACHED_GRAMMARS = 16
CACHED_VERDICTS = 4096
# The default is too few for an object with some hundreds of optional properties.
MAX_ROW_ITEMS = 30_000
# The parts of an error that quote the generated grammar, which the client never wrote.
_SOURCE = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*|<non-verbose/>", re.DOTALL)


class Constraint:
    """One sequence's state in its grammar."""

    def __init__(self, matcher: LLMatcher, grammar_tokenizer: GrammarTokenizer, param: str) -> None:
        self._matcher = matcher
        self._grammar_tokenizer = grammar_tokenizer
        self._param = param

    @property
    def is_complete(self) -> bool:
        """Nothing but the end may follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        if self._grammar_tokenizer.vocabulary.ends_generation(token):
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def allowed_length(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def mask(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._grammar_tokenizer.vocabulary.size, bitorder="little").view(
            np.bool_
        )

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = f"The grammar from `{self._param}` could not be followed: {_problem(self._matcher)}"
            raise WorkerError("invalid_request", cause, "Simplify it", self._param)


class LazyConstraint(Constraint):
    """Holds one call that the model has opened. If it cannot, the call goes on freely: that is no error."""

    @property
    def is_complete(self) -> bool:
        return False

    @property
    def is_over(self) -> bool:
        return self._matcher.is_error() or self._matcher.is_accepting()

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

    def open(self, written: str) -> LazyConstraint | None:
        """The constraint on the rest of a call, unless what is `written` has already left the grammar."""
        constraint = LazyConstraint(self._matcher.deep_copy(), self._grammar_tokenizer, "tools")
        tokenize = self._grammar_tokenizer.tokenizer.greedy_tokenize
        for part in self._special.split(written):
            for token in [part] if isinstance(part, int) else tokenize(part):
                constraint.consume(token)
        return None if constraint.is_over else constraint


class Grammars:
    """Compiles grammars. That can take long, so the engine's thread never calls it."""

    def __init__(self, vocabulary: LlamaVocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._grammar_tokenizer: GrammarTokenizer | None = None
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)
        self._verdicts: dict[bytes, bool] = {}

    def constraints(self, grammar: str, param: str, count: int) -> list[Constraint]:
        matcher = self._compiled(grammar)
        if matcher.is_error():
            cause = f"`{param}` cannot be compiled to a grammar: {_problem(matcher)}"
            raise WorkerError("invalid_request", cause, "Correct or simplify it", param)
        assert self._grammar_tokenizer
        with self._lock:
            return [Constraint(matcher.deep_copy(), self._grammar_tokenizer, param) for _ in range(count)]

    def lazy(self, grammar: str) -> LazyGrammar:
        """`grammar` must compile."""
        matcher = self._compiled(grammar)
        assert self._grammar_tokenizer
        with self._lock:
            return LazyGrammar(matcher.deep_copy(), self._grammar_tokenizer, self._special_tokens)

    def compiles(self, grammar: str) -> bool:
        """Verdicts outlast grammars, since a request may need one for each of its tools, at every turn."""
        key = hashlib.sha256(grammar.encode()).digest()
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= CACHED_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = not self._compiled(grammar).is_error()
        return verdict

    @functools.cached_property
    def _special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._vocabulary)

    def _compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            self._grammar_tokenizer = self._grammar_tokenizer or GrammarTokenizer(self._vocabulary)
        matcher = LLMatcher(
            self._grammar_tokenizer.tokenizer,
            grammar,
            log_level=0,
            limits=LLParserLimits(verbose_errors=False, max_items_in_row=MAX_ROW_ITEMS),
        )
        if not matcher.is_error():
            # Some grammars fail only here, and they must be refused before the reply starts.
            matcher.compute_bitmask()
        return matcher


def _problem(matcher: LLMatcher) -> str:
    return " ".join(_SOURCE.sub("", matcher.get_error()).split())[:400].rstrip(".")
