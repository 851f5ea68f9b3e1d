"""Jinja as chat templates expect it, in an immutable sandbox with no loader and a budget."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import cache, wraps
from typing import Any, Final, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from backends.errors import WorkerError
from backends.prompt.budget import Clock, OverBudget, check_size
from backends.prompt.escape import ESCAPE, MARK, Escaper, restore
from backends.prompt.refusals import invalid
from backends.protocol import worker_pb2 as pb
from backends.surrogates import without_lone_surrogates

_CLOCK: Final[ContextVar[Clock]] = ContextVar("clock")
_MAX_INTEGER_BITS: Final = 4096
# Filters and string methods whose result can be far larger than their arguments.
_GROWING_FILTERS: Final = ("center", "indent", "replace", "join", "batch", "slice", "format", "wordwrap")
_GROWING_METHODS: Final = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "replace", "join"})
_WIDE_FIELD: Final = re.compile(r"[%:][^a-zA-Z%}]*\d{8}")


class _Refusal(Exception):
    """The template's own `raise_exception`."""


class _Scratch(list[Any]):
    """A list that the template made itself, and so may change."""


class _Generation(Extension):
    """`{% generation %}` marks text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Meter(NodeTransformer):
    """Routes loops and new values through the budget, which the sandbox's own hooks do not see."""

    def _through(self, name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("_timed", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return self._through("_sized", self.generic_visit(node))

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        return self._through("_sized", self.generic_visit(node))

    def visit_List(self, node: nodes.List) -> nodes.Node:
        return self._through("_scratch", self.generic_visit(node))


def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    clock = _CLOCK.get()
    for item in items:
        clock.tick()
        yield item


def _sized(_: object, value: Any) -> Any:
    _CLOCK.get().tick()
    if isinstance(value, str | list | tuple):
        check_size(len(value))
    return value


def _check_growth(name: str, arguments: Iterable[Any]) -> None:
    values = [value for value in arguments if isinstance(value, str | list | int)]
    sizes = [len(value) if isinstance(value, Sized) else value for value in values]
    check_size(max(sizes, default=0))
    if name == "replace" and len(values) > 2 and isinstance(values[0], str):
        check_size(values[0].count(str(values[1])) * sizes[2])
    elif name == "join" and len(values) > 1:
        check_size(sizes[0] * sizes[1])
    elif name == "format" and values and _WIDE_FIELD.search(str(values[0])):
        raise OverBudget("it formats a field that is too wide")


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, [*args, *kwargs.values()])
        return function(*args, **kwargs)

    return guarded


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own_list = isinstance(obj, _Scratch) and attr in ("append", "pop")
        return own_list or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None) if callable(function) else None
        if isinstance(owner, str) and function.__name__ in _GROWING_METHODS:
            _check_growth(function.__name__, [owner, *args])
        return _sized(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_INTEGER_BITS:
                raise OverBudget("it computes a number that is too large")
        elif operator == "+" and {type(left), type(right)} == {str, jinja2.Undefined}:
            # As llama.cpp has it: some templates add a variable that only their makers' server sets.
            return f"{left}{right}"
        elif operator == "*":
            _check_growth("join", [left, right])
        elif operator == "%":
            _check_growth("format", [left])
        return _sized(context, super().call_binop(context, operator, left, right))


def _plain(value: object) -> object:
    if isinstance(value, jinja2.Undefined):
        return None
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """As transformers has it: keys in their own order, and no HTML escapes."""
    _check_growth("indent", [indent])
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=_plain, **options)
    if ensure_ascii:
        for sign in (MARK, ESCAPE):
            text = text.replace(json.dumps(sign)[1:-1], sign)
    return text


@jinja2.pass_context
def _from_json(context: Context, text: str) -> Any:
    return context["_escaper"].data(json.loads(without_lone_surrogates(restore(text).encode())))


def _refuse(message: object) -> NoReturn:
    raise _Refusal(restore(str(message)))


@cache
def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation]
    )
    filters = environment.filters
    filters.update({name: _guarded(name, filters[name]) for name in _GROWING_FILTERS})
    # Taking the context keeps Jinja from running a filter at compile time, outside the budget.
    filters["_timed"] = jinja2.pass_context(_timed)
    filters["_sized"] = jinja2.pass_context(_sized)
    filters.update(_scratch=jinja2.pass_context(lambda _, items: _Scratch(items)))
    filters.update(tojson=_to_json, from_json=_from_json, fromjson=_from_json)
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment


class JinjaTemplate:
    """A compiled template. Raises WorkerError, naming the template's place."""

    def __init__(self, template: pb.Template, escaper: Escaper) -> None:
        self.source = template.source.removeprefix("\ufeff")
        self._origin = template
        self._escaper = escaper
        environment = _environment()
        try:
            tree = _Meter().visit(environment.parse(self.source))
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self._compiled = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise self._failure(
                f"line {max(template.first_line, 1) + error.lineno - 1}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise self._failure("it is nested too deeply") from None

    def render(self, variables: Mapping[str, Any], timeout_s: float = math.inf) -> str:
        _CLOCK.set(Clock(timeout_s))
        pieces = []
        size = 0
        try:
            for piece in self._compiled.generate(variables, _escaper=self._escaper):
                size += len(piece)
                check_size(size)
                pieces.append(piece)
        except _Refusal as refusal:
            cause = f"The model's chat template refuses this chat: {str(refusal)[:500].rstrip('.')}"
            raise invalid(cause, "Change the messages as it asks", param="messages") from None
        except Exception as error:  # A template can provoke any exception.
            raise self._failure(restore(str(error))[:500] or type(error).__name__) from None
        return "".join(pieces)

    def _failure(self, problem: str) -> WorkerError:
        cause = f"The chat template in {self._origin.file or 'the config'} failed: {problem.rstrip('.')}"
        return WorkerError("template_failed", cause, "Give the model a working template in its YAML file")
