"""A template's source as tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

_SPACE: Final = " \t\r\n"
_OPEN: Final = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT: Final = re.compile(r"/\*.*?\*/", re.DOTALL)
_CLOSE: Final = re.compile(r"\}\}|([ \t\r\n]-)\}\}")
_TOKEN: Final = re.compile(
    r"""(?P<space>[ \t\r\n])
    |(?P<string>"(?:\\.|[^"\\\n])*")
    |(?P<raw>`[^`]*`)
    |(?P<character>'(?:\\.|[^'\\\n])+')
    |(?P<number>[-+]?\.?[0-9](?:[eEpP][-+]|[\w.])*)
    |(?:(?P<field>\.\w*)|(?P<variable>\$\w*)|(?P<word>\w+))(?=[ \t\r\n.,|:()]|\}\}|\Z)
    |(?P<sign>:=|[=|(),])""",
    re.VERBOSE,
)
_ESCAPE: Final = re.compile(r"\\(?:x([0-9a-fA-F]{2})|([0-3][0-7]{2})|u(\w{4})|U(\w{8})|(.))|([^\\]+)")
_SIMPLE_ESCAPES: Final = dict(zip("abfnrtv\\", "\a\b\f\n\r\t\v\\", strict=True))


class TemplateError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Token:
    # A group of `_TOKEN`, a sign's own text, or one of: text, open, close, end.
    kind: str
    text: str
    line: int
    after_space: bool = False


def tokens(source: str) -> Iterator[Token]:
    position, line = 0, 1
    trim_next = False
    while True:
        opening = _OPEN.search(source, position)
        end = opening.start() if opening else len(source)
        text = source[position:end].lstrip(_SPACE if trim_next else "")
        if text := text.rstrip(_SPACE if opening and opening[1] else ""):
            yield Token("text", text, line)
        line += source.count("\n", position, end)
        if opening is None:
            yield Token("end", "the end of the template", line)
            return
        inner_line = line + opening[0].count("\n")
        if source.startswith("/*", opening.end()):
            comment = _COMMENT.match(source, opening.end())
            if not (closing := comment and _CLOSE.match(source, comment.end())):
                raise TemplateError(line, "a comment must end with `*/}}`")
        else:
            action, closing = _action(source, opening.end(), inner_line)
            yield from action
        position, trim_next = closing.end(), bool(closing[1])
        line += source.count("\n", end, position)


def _action(source: str, position: int, line: int) -> tuple[list[Token], re.Match[str]]:
    found = [Token("open", "{{", line)]
    after_space = False
    while not (closing := _CLOSE.match(source, position)):
        if not (match := _TOKEN.match(source, position)):
            if position == len(source):
                raise TemplateError(found[0].line, "`{{` is never closed")
            word = re.split(r"(?<=.)(?:\s|\}\})", source[position : position + 40])[0]
            problem = "a string is never closed" if word[0] in "\"`'" else f"`{word}` cannot be read"
            raise TemplateError(line, problem)
        kind = match[0] if match.lastgroup == "sign" else str(match.lastgroup)
        if kind != "space":
            found.append(Token(kind, match[0], line, after_space))
        after_space = kind == "space"
        position, line = match.end(), line + match[0].count("\n")
    return [*found, Token("close", "}}", line)], closing


def unquote(literal: str) -> str:
    """The value of a string or character literal. Raises ValueError."""
    if literal[0] == "`":
        return literal[1:-1].replace("\r", "")
    escapes = {**_SIMPLE_ESCAPES, literal[0]: literal[0]}
    data = b""
    for hexadecimal, octal, short, long, simple, plain in _ESCAPE.findall(literal[1:-1]):
        if hexadecimal or octal:
            data += bytes([int(hexadecimal, 16) if hexadecimal else int(octal, 8)])
        elif simple and simple not in escapes:
            raise ValueError(f"unknown escape \\{simple}")
        else:
            data += (plain or (escapes[simple] if simple else chr(int(short or long, 16)))).encode()
    return data.decode(errors="replace")
