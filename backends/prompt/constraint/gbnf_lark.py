"""A GBNF grammar in llguidance's Lark, with the same meaning.

llguidance's own converter makes lexemes of some rules, and a lexeme never gives a character back: after
`[a-z]+` no `"s"` can follow. So here a grammar without recursion is one lexeme, and in any other each
character is its own.
"""

import json
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Final

from backends.prompt.budget import check_time
from backends.prompt.constraint.gbnf import Characters, Choice, Node, Reference, Repeat, Token, read_rules
from backends.prompt.refusals import invalid

MAX_GBNF_CHARS: Final = 1 << 18
# Given a loop of nothing but whitespace, a small model can stay in it for ever.
MAX_WHITESPACE_REPEATS: Final = 64
_LAST_CODE: Final = 0x10FFFF
_NOTHING: Final = '""'


def gbnf_to_lark(gbnf: str, token_ids: Mapping[str, int], param: str) -> str:
    if len(gbnf) > MAX_GBNF_CHARS:
        cause = f"The grammar has {len(gbnf)} characters, and the limit is {MAX_GBNF_CHARS}"
        raise invalid(cause, "Send a smaller grammar", param=param)
    try:
        return _Writer(read_rules(gbnf.removeprefix("\ufeff")), token_ids).write()
    except (ValueError, RecursionError) as error:
        raise invalid(
            f"`{param}` is not a valid GBNF grammar: {error}", "Correct the grammar", param=param
        ) from None


def _leaves(node: Node) -> Iterator[Node]:
    check_time()
    if isinstance(node, Choice):
        for sequence in node.sequences:
            for item in sequence:
                yield from _leaves(item)
    elif isinstance(node, Repeat):
        yield from _leaves(node.item)
    else:
        yield node


def _as_loop(name: str, rule: Choice) -> Choice:
    """`x ::= a x | b` as `a* b`. Recursion would cost the parser more with each turn."""
    match rule.sequences:
        case ((Repeat(Choice(inner), 0, 1),),):
            sequences = (*inner, ())
        case _:
            sequences = rule.sequences
    again = tuple(each[:-1] for each in sequences if each[-1:] == (Reference(name),))
    last = tuple(each for each in sequences if each[-1:] != (Reference(name),))
    if not last:
        raise ValueError(f"the rule `{name}` never ends")
    return Choice(((Repeat(Choice(again), 0, None), Choice(last)),)) if again else rule


class _Writer:
    def __init__(self, rules: dict[str, Choice], token_ids: Mapping[str, int]) -> None:
        self._token_ids = token_ids
        self._rules: dict[str, Choice] = {}
        uses: dict[str, set[str]] = {}
        has_tokens = False
        pending = ["root"]
        while pending:
            if (name := pending.pop()) not in rules:
                raise ValueError(f"there is no rule `{name}`")
            if name not in uses:
                self._rules[name] = _as_loop(name, rules[name])
                leaves = list(_leaves(self._rules[name]))
                uses[name] = {leaf.name for leaf in leaves if isinstance(leaf, Reference)}
                has_tokens |= any(isinstance(leaf, Token) for leaf in leaves)
                pending += sorted(uses[name])
        self._one_lexeme = _is_acyclic(uses) and not has_tokens
        prefix = "T" if self._one_lexeme else "r"
        self._names = {name: f"{prefix}{index}" for index, name in enumerate(self._rules)}
        self._blank_rules: set[str] = set()
        # A rule is met before those that it uses.
        for name, rule in reversed(self._rules.items()):
            if self._is_blank(rule):
                self._blank_rules.add(name)

    def write(self) -> str:
        lines = [f"{self._names[name]}: {self._text(rule)}" for name, rule in self._rules.items()]
        return "\n".join([f"start: {self._names['root']}", *lines])

    def _is_blank(self, node: Node) -> bool:
        def blank(leaf: Node) -> bool:
            if isinstance(leaf, str):
                return not leaf.strip()
            if isinstance(leaf, Characters):
                return not leaf.negated and all(9 <= first <= last <= 32 for first, last in leaf.ranges)
            return isinstance(leaf, Reference) and leaf.name in self._blank_rules

        return all(map(blank, _leaves(node)))

    def _text(self, node: Node) -> str:
        if isinstance(node, str):
            pieces = [node] if self._one_lexeme or not node else node
            return f"({' '.join(json.dumps(piece) for piece in pieces)})"
        if isinstance(node, Reference):
            return self._names[node.name]
        if isinstance(node, Token):
            return self._token(node.spelling)
        if isinstance(node, Characters):
            ranges = "".join(f"\\x{{{a:x}}}-\\x{{{min(b, _LAST_CODE):x}}}" for a, b in node.ranges)
            return f"/[{'^' * node.negated}{ranges}]/" if ranges else "/(?s:.)/"
        if isinstance(node, Choice):
            return f"({' | '.join(' '.join(map(self._text, each)) or _NOTHING for each in node.sequences)})"
        most = node.most
        if most is None and self._is_blank(node.item):
            most = max(node.least, MAX_WHITESPACE_REPEATS)
        return f"({self._text(node.item)}{{{node.least},{most or ''}}})" if most != 0 else _NOTHING

    def _token(self, spelling: str) -> str:
        name = spelling.removeprefix("!")
        number = name[2:-2] if name.startswith("<[") else str(self._token_ids.get(name, ""))
        if not number.isdecimal():
            raise ValueError(f"`{name}` is not a special token of this model")
        return f"<[{'^' * (name != spelling)}{number}]>"


def _is_acyclic(uses: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True
