"""Tokens to a syntax tree, refusing unknown functions and variables before any request needs them."""

import difflib
import re
from typing import Final

from backends.prompt.gotemplate.functions import FUNCTIONS
from backends.prompt.gotemplate.lexer import TemplateError, Token, tokens, unquote
from backends.prompt.gotemplate.nodes import (
    Block,
    Bodies,
    Body,
    Constant,
    Function,
    Include,
    Jump,
    Lookup,
    Node,
    Operand,
    Pipeline,
)

_CONSTANTS: Final = {"true": True, "false": False, "nil": None}
_LAZY_FUNCTIONS: Final = ("and", "or")
_OCTAL: Final = re.compile(r"[-+]?0[0-9_]+")


def parse(source: str) -> Bodies:
    parser = _Parser(list(tokens(source)))
    try:
        return parser.whole()
    except RecursionError:
        raise TemplateError(parser.next.line, "it is nested too deeply") from None


class _Parser:
    def __init__(self, found: list[Token]) -> None:
        self._left = found[::-1]
        self._bodies: Bodies = {}
        self._variables = ["$"]
        self._loops = 0
        self._depth = 0

    @property
    def next(self) -> Token:
        return self._left[-1]

    def whole(self) -> Bodies:
        self._bodies[None] = self._body()
        if self.next.kind != "end":
            raise self._error(f"`{self.next.text}` closes nothing")
        return self._bodies

    def _error(self, problem: str) -> TemplateError:
        return TemplateError(self.next.line, problem)

    def _take(self, *kinds: str) -> Token | None:
        return self._left.pop() if self.next.kind in kinds else None

    def _expect(self, *kinds: str) -> Token:
        if token := self._take(*kinds):
            return token
        raise self._error(f"unexpected `{self.next.text}`")

    def _keyword(self, *words: str) -> str:
        return self._left.pop().text if self.next.kind == "word" and self.next.text in words else ""

    def _body(self) -> Body:
        """Nodes up to the end of the source, or up to the word of an `else` or `end` action."""
        nodes: list[Node] = []
        while token := self._take("text", "open"):
            if token.kind == "text":
                nodes.append(token.text)
            elif self.next.text in ("else", "end"):
                break
            elif self._depth == 0 and self._keyword("define"):
                name = self._name()
                self._expect("close")
                self._define(name, token.line)
            else:
                nodes.append(self._action(token.line))
        return tuple(nodes)

    def _action(self, line: int) -> Node:
        if keyword := self._keyword("if", "with", "range"):
            return self._block(keyword, line)
        if keyword := self._keyword("break", "continue"):
            if not self._loops:
                raise self._error(f"`{keyword}` stands outside a `range`")
            self._expect("close")
            return Jump(keyword)
        if keyword := self._keyword("template", "block"):
            name = self._name()
            bare = keyword == "template" and self._take("close")
            include = Include(line, name, None if bare else self._pipeline("close"))
            if keyword == "block":
                self._define(name, line)
            return include
        return self._pipeline("close")

    def _name(self) -> str:
        return str(self._constant(self._expect("string", "raw")))

    def _define(self, name: str, line: int) -> None:
        outer = self._variables, self._loops
        self._variables, self._loops = ["$"], 0
        self._depth += 1
        body = self._body()
        self._end("define", line)
        self._depth -= 1
        self._variables, self._loops = outer
        if _is_blank(self._bodies.get(name, ())):
            self._bodies[name] = body
        elif not _is_blank(body):
            raise TemplateError(line, f"the template {name!r} is defined twice")

    def _block(self, keyword: str, line: int) -> Block:
        known = len(self._variables)
        pipeline = self._pipeline("close", 2 if keyword == "range" else 1)
        self._depth += 1
        self._loops += keyword == "range"
        body = self._body()
        self._loops -= keyword == "range"
        otherwise: Body = ()
        has_else = self._keyword("else")
        if has_else and keyword != "range" and self._keyword(keyword):
            otherwise = (self._block(keyword, line),)
        else:
            if has_else:
                self._expect("close")
                otherwise = self._body()
            self._end(keyword, line)
        self._depth -= 1
        del self._variables[known:]
        return Block(keyword, pipeline, body, otherwise)

    def _end(self, keyword: str, line: int) -> None:
        if self.next.kind == "end":
            raise TemplateError(line, f"`{keyword}` has no `end`")
        if not self._keyword("end"):
            raise self._error(f"unexpected `{self.next.text}`")
        self._expect("close")

    def _pipeline(self, closer: str, most_variables: int = 1) -> Pipeline:
        line = self.next.line
        names = []
        while self.next.kind == "variable" and self._left[-2].kind in (":=", "=", ","):
            names.append(self._expect("variable").text)
            if len(names) == most_variables or not self._take(","):
                break
        assigns = bool(names) and self._expect(":=", "=").kind == "="
        self._variables += names
        commands = [self._command()]
        while self._take("|") and self.next.kind != closer:
            commands.append(self._command())
            if isinstance(commands[-1][0], Constant) or commands[-1][0] == Lookup(".", ()):
                raise self._error("only a function can follow `|`")
        self._expect(closer)
        return Pipeline(line, tuple(commands), tuple(names), assigns)

    def _command(self) -> tuple[Operand, ...]:
        operands = [self._operand()]
        while self.next.after_space and self.next.kind not in ("|", ")"):
            operands.append(self._operand())
        return tuple(operands)

    def _operand(self) -> Operand:
        token = self._expect("field", "variable", "word", "(", "string", "raw", "character", "number")
        start: str | Function | Pipeline
        if token.text == ".":
            return Lookup(".", ())
        if token.kind == "field":
            return Lookup(".", (token.text[1:], *self._fields()))
        if token.kind == "variable":
            if (start := token.text) not in self._variables:
                raise TemplateError(token.line, f"the variable `{start}` is not defined")
        elif token.kind == "(":
            start = self._pipeline(")")
        elif token.kind == "word" and token.text not in _CONSTANTS:
            start = _function(token)
        else:
            return Constant(self._constant(token))
        fields = self._fields()
        return start if isinstance(start, Function) and not fields else Lookup(start, fields)

    def _fields(self) -> tuple[str, ...]:
        fields = []
        while self.next.kind == "field" and not self.next.after_space and self.next.text != ".":
            fields.append(self._left.pop().text[1:])
        return tuple(fields)

    def _constant(self, token: Token) -> str | int | float | bool | None:
        try:
            if token.kind == "word":
                return _CONSTANTS[token.text]
            if token.kind == "number":
                return _number(token.text)
            return ord(unquote(token.text)) if token.kind == "character" else unquote(token.text)
        except (ValueError, TypeError, OverflowError):
            raise TemplateError(token.line, f"the constant `{token.text}` is not supported") from None


def _is_blank(body: Body) -> bool:
    return all(isinstance(node, str) and node.isspace() for node in body)


def _function(token: Token) -> Function:
    if token.text in FUNCTIONS or token.text in _LAZY_FUNCTIONS:
        return Function(token.text)
    near = "".join(
        f" (the nearest is `{name}`)" for name in difflib.get_close_matches(token.text, FUNCTIONS, 1)
    )
    raise TemplateError(token.line, f"the function `{token.text}` is not supported{near}")


def _number(text: str) -> int | float:
    if "x" not in text.lower() and re.search("[.eE]", text):
        return float(text)
    value = int(text, 8 if _OCTAL.fullmatch(text) else 0)
    if not -(2**63) <= value < 2**63:
        raise OverflowError
    return value
