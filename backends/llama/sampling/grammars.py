"""Compiles grammars, within limits of time and memory, and keeps the latest."""

import functools
import hashlib
import threading
import time
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits

from backends.errors import WorkerError
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.llama.sampling.constraint import Allowance, Constraint, LazyGrammar, problem_of
from backends.llama.sampling.grammar_tokenizer import GrammarTokenizer
from backends.llama.sampling.grammar_trial import MAX_COMPILE_BYTES, MAX_ROW_ITEMS, GrammarTrials, TooCostly
from backends.prompt import budget
from backends.prompt.grammar_rules import SpecialTokens

CACHED_GRAMMARS = 16
CACHED_VERDICTS = 4096
CACHED_BYTES = 2 * MAX_COMPILE_BYTES
# Each choice gets a copy of the lexer. llguidance does not say how large that is, so its time is limited.
COPY_TIMEOUT_S = 0.25


class _Compiled(NamedTuple):
    # None if there is a problem.
    matcher: LLMatcher | None
    problem: str = ""
    size_bytes: int = 0


class Grammars:
    """Compiling can take long, so the engine's thread never calls it."""

    def __init__(self, vocabulary: LlamaVocabulary) -> None:
        self._vocabulary = vocabulary
        # Its process starts while the tokenizer is built.
        self._trials = GrammarTrials(vocabulary.size)
        self._grammar_tokenizer = GrammarTokenizer(vocabulary)
        self._lock = threading.Lock()
        # Least recently used first.
        self._cache: dict[bytes, _Compiled] = {}
        self._verdicts: dict[bytes, bool] = {}

    def constraints(self, grammar: str, param: str, count: int) -> list[Constraint]:
        matcher, allowance = self._matcher(grammar, param), Allowance(self._vocabulary.size)
        deadline = time.thread_time() + COPY_TIMEOUT_S
        constraints = []
        for _ in range(count):
            if time.thread_time() > deadline:
                cause = f"The grammar from `{param}` is too large to copy for each of {count} choices"
                raise WorkerError("invalid_request", cause, "Simplify it, or lower `n`", param)
            with self._lock:
                constraints.append(Constraint(matcher.deep_copy(), self._grammar_tokenizer, param, allowance))
        return constraints

    def lazy(self, grammar: str) -> LazyGrammar:
        """`grammar` must compile."""
        matcher = self._matcher(grammar, "tools")
        with self._lock:
            return LazyGrammar(matcher.deep_copy(), self._grammar_tokenizer, self._special_tokens)

    def compiles(self, grammar: str) -> bool:
        """Verdicts outlast grammars, since a request may need one for each of its tools, at every turn."""
        if (verdict := self._verdicts.get(key := _digest(grammar))) is None:
            if len(self._verdicts) >= CACHED_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._compiled(grammar).matcher is not None
        return verdict

    @functools.cached_property
    def _special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._vocabulary)

    def _matcher(self, grammar: str, param: str) -> LLMatcher:
        matcher, problem, _ = self._compiled(grammar)
        if matcher is None:
            cause = f"`{param}` cannot be compiled to a grammar: {problem}"
            raise WorkerError("invalid_request", cause, "Correct or simplify it", param)
        return matcher

    def _compiled(self, grammar: str) -> _Compiled:
        key = _digest(grammar)
        compiled = self._cache.get(key) or self._compile(grammar)
        with self._lock:
            cache = self._cache
            cache.pop(key, None)
            cache[key] = compiled
            while len(cache) > CACHED_GRAMMARS or sum(c.size_bytes for c in cache.values()) > CACHED_BYTES:
                del cache[next(iter(cache))]
        return compiled

    def _compile(self, grammar: str) -> _Compiled:
        try:
            size_bytes = self._trials.run(grammar)
        except TooCostly as error:
            return _Compiled(None, str(error))
        matcher = self._new_matcher(grammar)
        # The trial has bounded this time.
        budget.renew()
        return (
            _Compiled(None, problem_of(matcher)) if matcher.is_error() else _Compiled(matcher, "", size_bytes)
        )

    def _new_matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=MAX_ROW_ITEMS)
        matcher = LLMatcher(self._grammar_tokenizer.tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            # Some grammars fail only here, and they must be refused before the reply starts.
            matcher.compute_bitmask()
        return matcher


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()
