"""A stand-in for a model that writes anything its grammar allows, and a vocabulary to suit any template."""

import random
import re
from functools import cache, cached_property

import numpy as np

from backends.llama.sampling.grammars import Grammars
from backends.prompt import Prompter
from backends.prompt.formats import Tags
from tests.backends.prompt.support import read_pieces, spec

MARKER = re.compile(
    r"<\|[\w:\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:seed:|minimax:)?(?:think|tool_call)>"
    r"|\]<\]minimax\[>\["
)
END = 256


class ByteVocabulary:
    """A token for each byte, one that ends generation, and a control token for each marker in a template."""

    adds_bos = False
    longest_piece_bytes = 64
    # llguidance wants an address, which it only hands back to the tokenizer.
    pointer = 1

    def __init__(self, template):
        markers = ["<end>", *sorted(set(MARKER.findall(template)))]
        self.control_tokens = {text: END + index for index, text in enumerate(markers)}
        self.user_tokens, self.roles, self.end_tokens = {}, {"eos": END}, [END]
        self._pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in markers]
        self._splitter = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self.size = len(self._pieces)

    def tokenize(self, text, *, parse_special):
        parts = enumerate(self._splitter.split(text) if parse_special else [text])
        return [
            token for i, part in parts for token in ([self.control_tokens[part]] if i % 2 else part.encode())
        ]

    def piece(self, token):
        return self._pieces[token]

    def all_pieces(self):
        return list(self._pieces)

    def chat_template(self, name=""):
        return None

    def ends_generation(self, token):
        return token == END


@cache
def grammars_of(vocabulary):
    return Grammars(vocabulary)


class Stage:
    """One model's prompt code, with tokens played through its grammar and its reader."""

    def __init__(self, jinja="", vocabulary=None, **options):
        self.spec = spec(jinja, **options)
        source = "".join([self.spec.prompt.jinja.source, *options.get("go", {}).values()])
        self.vocabulary = vocabulary or ByteVocabulary(source)
        self.prompter = Prompter(self.spec, self.vocabulary)

    @cached_property
    def _closers(self):
        """What ends a string or a thought, which random bytes would never spell."""
        renderer = self.prompter._planner.templates.renderer(has_tools=True)
        row = renderer.call_format
        tags = row.arguments if isinstance(row.arguments, Tags) else None
        ends = [tags.close + follower for follower in (tags.open, row.arguments_end)] if tags else []
        ends += [renderer.thinking.close] if renderer.thinking else []
        return [self.tokens(text) for text in ('"', *ends)]

    def tokens(self, text):
        return self.vocabulary.tokenize(text, parse_special=True)

    def prepare(self, job):
        return self.prompter.prepare(job, 1 << 20)

    def constraint(self, prompt):
        return grammars_of(self.vocabulary).constraints(prompt.grammar, prompt.grammar_param, 1)[0]

    def allows(self, job, text):
        constraint = self.constraint(self.prepare(job))
        for token in self.tokens(text):
            if not constraint.allows(token):
                return False
            constraint.consume(token)
        return constraint.allows(self.vocabulary.roles["eos"])

    def first_refused(self, job, text):
        """Play `text` as the engine does under a lazy grammar. Gives what remains once a token is refused."""
        prompt, tokens, call = self.prepare(job), self.tokens(text), None
        grammar, reader = grammars_of(self.vocabulary).lazy(prompt.grammar), prompt.reader()
        for index, token in enumerate(tokens):
            if call and not call.allows(token):
                return b"".join(map(self.vocabulary.piece, tokens[index:])).decode(errors="replace")
            reader.feed(token)
            if call:
                call.consume(token)
            written, call = reader.opened_call(), None if call and call.is_over else call
            call = call or (None if written is None else grammar.open(written))
        return None

    def read(self, job, text):
        return read_pieces(self.prepare(job).reader(), self.tokens(text))

    def wander(self, prompt, seed, limit=10_000):
        """Random bytes, leaning to those that close something, up to the grammar's end."""
        rng, constraint, tokens = random.Random(seed), self.constraint(prompt), []
        weights = np.full(self.vocabulary.size, 0.02)
        weights[32:127], weights[END:] = 1, 40
        weights[list(b'"}],\n\\@')] = 20, 20, 20, 10, 4, 4, 10
        while len(tokens) < limit:
            step = rng.choice(self._closers)
            if rng.random() < 0.5 or constraint.allowed_length(step) < len(step):
                totals = np.cumsum(weights * constraint.mask())
                step = [int(totals.searchsorted(rng.random() * totals[-1], "right"))]
            if step == [END]:
                return read_pieces(prompt.reader(), tokens)
            for token in step:
                constraint.consume(token)
            tokens += step
        return read_pieces(prompt.reader(), tokens, cut_short=True)
