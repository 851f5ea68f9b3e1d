"""The tokens that a grammar forces, on real vocabularies."""

import json

import pytest
from llguidance import LLMatcher

from backends.llama.sampling.grammars import Grammars
from tests.backends.prompt.support import vocabulary


def only(name, value):
    grammar = LLMatcher.grammar_from_json_schema({"const": value})
    return Grammars(vocabulary(name)).constraints(grammar, "response_format", 1)[0]


def written(name, value):
    constraint, tokens = only(name, value), []
    while not constraint.is_complete:
        for token in constraint.forced() or [int(constraint.mask().argmax())]:
            constraint.consume(token)
            tokens.append(token)
    return b"".join(map(vocabulary(name).piece, tokens))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("llama-spm", " a  b▁c 🦙</s>"),
        ("qwen35", "Say <think> or <tool_call>, é <|im_end|>"),
    ],
)
def test_forced_text_that_the_tokenizer_would_change_is_written_as_it_is(name, value):
    assert json.loads(written(name, value)) == value


def test_a_long_forced_run_does_not_overflow_the_tokenizers_stack():
    forced = only("deepseek-llm", "a" * 40_000).forced()
    assert b"".join(map(vocabulary("deepseek-llm").piece, forced)).startswith(b'"' + b"a" * 30_000)
