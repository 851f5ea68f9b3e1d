"""The syntax tree of a template."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constant:
    value: str | int | float | bool | None


@dataclass(frozen=True, slots=True)
class Function:
    name: str


@dataclass(frozen=True, slots=True)
class Lookup:
    """`.A.B`, `$x.A` or `(pipeline).A`. The start is "." or a variable's name."""

    start: "str | Function | Pipeline"
    fields: tuple[str, ...]


Operand = Constant | Function | Lookup


@dataclass(frozen=True, slots=True)
class Pipeline:
    line: int
    commands: tuple[tuple[Operand, ...], ...]
    variables: tuple[str, ...] = ()
    # `=` and not `:=`.
    assigns: bool = False


@dataclass(frozen=True, slots=True)
class Block:
    # if, with or range.
    keyword: str
    pipeline: Pipeline
    body: "Body"
    otherwise: "Body"


@dataclass(frozen=True, slots=True)
class Jump:
    # break or continue.
    keyword: str


@dataclass(frozen=True, slots=True)
class Include:
    line: int
    name: str
    pipeline: Pipeline | None


Node = str | Pipeline | Block | Jump | Include
Body = tuple[Node, ...]
# Bodies by the name that `define` gave them. The template's own is under None.
Bodies = dict[str | None, Body]
