"""Runs a syntax tree over data, within the rendering budget."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from backends.prompt.budget import Clock, OverBudget, check_size
from backends.prompt.gotemplate.functions import FUNCTIONS
from backends.prompt.gotemplate.lexer import TemplateError
from backends.prompt.gotemplate.nodes import (
    Block,
    Bodies,
    Body,
    Constant,
    Function,
    Include,
    Jump,
    Lookup,
    Operand,
    Pipeline,
)
from backends.prompt.gotemplate.values import Struct, show, sorted_items, type_name, weight


class Runner:
    """One rendering."""

    def __init__(self, bodies: Bodies, timeout_s: float = math.inf) -> None:
        self._bodies = bodies
        self._clock = Clock(timeout_s)
        self._pieces: list[str] = []
        self._size = 0
        self._line = 1
        # Names and values, innermost last.
        self._variables: list[list[Any]] = []

    def render(self, data: Any) -> str:
        try:
            self._template(None, data)
        except (ValueError, OverBudget) as error:
            raise TemplateError(self._line, str(error)) from None
        except RecursionError:
            raise TemplateError(self._line, "it is nested too deeply") from None
        return "".join(self._pieces)

    def _template(self, name: str | None, dot: Any) -> None:
        if name not in self._bodies:
            raise ValueError(f"no template is named {name!r}")
        outer, self._variables = self._variables, [["$", dot]]
        self._run(self._bodies[name], dot)
        self._variables = outer

    def _run(self, body: Body, dot: Any) -> Jump | None:
        self._clock.tick()
        for node in body:
            if isinstance(node, str):
                self._write(node)
            elif isinstance(node, Pipeline):
                value = self._pipeline(node, dot)
                if not node.variables:
                    self._write("<no value>" if value is None else show(value))
            elif isinstance(node, Include):
                self._line = node.line
                self._template(node.name, node.pipeline and self._pipeline(node.pipeline, dot))
            elif jump := (node if isinstance(node, Jump) else self._block(node, dot)):
                return jump
        return None

    def _write(self, text: str) -> None:
        self._size += len(text)
        check_size(self._size)
        self._pieces.append(text)

    def _block(self, block: Block, dot: Any) -> Jump | None:
        known = len(self._variables)
        value = self._pipeline(block.pipeline, dot)
        if block.keyword == "range":
            jump = None if self._loop(block, value) else self._run(block.otherwise, dot)
        elif value:
            jump = self._run(block.body, value if block.keyword == "with" else dot)
        else:
            jump = self._run(block.otherwise, dot)
        del self._variables[known:]
        return jump

    def _loop(self, block: Block, value: Any) -> bool:
        """Whether there was anything to loop over."""
        names, known = block.pipeline.variables, len(self._variables)
        looped = False
        for key, item in _entries(value, len(names)):
            looped = True
            for name, each in zip(names[::-1], (item, key), strict=False):
                self._variable(name)[1] = each
            jump = self._run(block.body, item)
            del self._variables[known:]
            if jump and jump.keyword == "break":
                break
        return looped

    def _variable(self, name: str) -> list[Any]:
        found = [variable for variable in self._variables if variable[0] == name]
        if not found:
            raise ValueError(f"the variable `{name}` is not defined")
        return found[-1]

    def _pipeline(self, pipeline: Pipeline, dot: Any) -> Any:
        self._line = pipeline.line
        piped: list[Any] = []
        for head, *operands in pipeline.commands:
            if isinstance(head, Function):
                piped = [self._call(head.name, operands, piped, dot)]
            elif operands or piped:
                raise ValueError("only a function takes arguments")
            elif head == Constant(None):
                raise ValueError("`nil` cannot stand alone")
            else:
                piped = [self._value(head, dot)]
        for name in pipeline.variables:
            if pipeline.assigns:
                self._variable(name)[1] = piped[0]
            else:
                self._variables.append([name, piped[0]])
        return piped[0]

    def _call(self, name: str, operands: Sequence[Operand], piped: list[Any], dot: Any) -> Any:
        self._clock.tick()
        if name in ("and", "or"):
            if not operands and not piped:
                raise ValueError(f"`{name}` needs a value")
            for operand in operands:
                if bool(value := self._value(operand, dot)) == (name == "or"):
                    return value
            return piped[0] if piped else value
        values = [*(self._value(operand, dot) for operand in operands), *piped]
        try:
            result = FUNCTIONS[name](values)
        except (ValueError, TypeError, ArithmeticError, OSError) as error:
            raise ValueError(f"`{name}` failed: {error}") from None
        check_size(weight(result))
        return result

    def _value(self, operand: Operand, dot: Any) -> Any:
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Function):
            return self._call(operand.name, (), [], dot)
        value = self._start(operand, dot)
        # A missing key has every field, all missing; a nil value has none.
        missing = value is None
        for name in operand.fields:
            if isinstance(value, dict):
                missing, value = name not in value, value.get(name)
            elif isinstance(value, Struct) and name in value.fields:
                value = value.fields[name]
            elif not missing:
                known = f"; it has {', '.join(value.fields)}" if isinstance(value, Struct) else ""
                raise ValueError(f"this {type_name(value)} has no field `.{name}`{known}")
        return value

    def _start(self, lookup: Lookup, dot: Any) -> Any:
        if isinstance(lookup.start, Pipeline):
            return self._pipeline(lookup.start, dot)
        if isinstance(lookup.start, Function):
            return self._value(lookup.start, dot)
        return dot if lookup.start == "." else self._variable(lookup.start)[1]


def _entries(value: Any, variables: int) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return sorted_items(value)
    if value is None or isinstance(value, list):
        return enumerate(value or ())
    if type(value) is int and variables < 2:
        return enumerate(range(value))
    raise ValueError(f"`range` cannot go over a {type_name(value)}")
