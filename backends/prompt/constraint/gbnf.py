"""llama.cpp's GBNF, read into a tree."""

import re
from dataclasses import dataclass
from typing import Final

_TOKEN: Final = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<head>[\w-]+)[ \t]*::=
    |(?P<name>[\w-]+)
    |(?P<text>"(?:\\.|[^"\\])*")
    |(?P<set>\[(?:\\.|[^\]\\])*\])
    |(?P<token>!?<[^>\s]+>)
    |(?P<repeat>[*+?]|\{\s*\d{1,6}\s*(?:,\s*\d{0,6}\s*)?\})
    |(?P<sign>[()|.])
    |(?P<wrong>.+)  # all the rest, or each of many unclosed brackets would be searched to the end""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE: Final = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00[0-9a-fA-F]{6}|\\."
_RANGE: Final = re.compile(f"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_ESCAPES: Final = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS: Final = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True, slots=True)
class Characters:
    """One character, from ranges of code points or from outside them."""

    ranges: tuple[tuple[int, int], ...]
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Reference:
    name: str


@dataclass(frozen=True, slots=True)
class Token:
    """`<text>` or `<[id]>`, or with `!` any other token."""

    spelling: str


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Choice:
    sequences: tuple[tuple["Node", ...], ...]


# A string is literal text.
Node = str | Characters | Reference | Token | Repeat | Choice


def read_rules(source: str) -> dict[str, Choice]:
    """Raises ValueError, naming the line."""
    reader = _Reader(source)
    try:
        return reader.rules()
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"line {reader.line}: {problem}") from None


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._left = [match for match in _TOKEN.finditer(source) if match.lastgroup != "space"][::-1]
        self._position = 0

    @property
    def line(self) -> int:
        return self._source.count("\n", 0, self._position) + 1

    def _take(self, *kinds: str) -> re.Match[str] | None:
        """The next token, if it is of one of these groups or is one of these signs."""
        if not self._left:
            return None
        token = self._left[-1]
        self._position = token.start()
        return self._left.pop() if (token["sign"] or token.lastgroup) in kinds else None

    def rules(self) -> dict[str, Choice]:
        rules = {}
        while head := self._take("head"):
            rules[head["head"]] = self._choice()
        if self._left:
            raise ValueError(f"`{self._source[self._position :].splitlines()[0][:40]}` cannot be read")
        return rules

    def _choice(self) -> Choice:
        sequences = [self._sequence()]
        while self._take("|"):
            sequences.append(self._sequence())
        return Choice(tuple(sequences))

    def _sequence(self) -> tuple[Node, ...]:
        items = []
        while token := self._take("name", "text", "set", "token", "(", "."):
            item = self._item(token)
            while repeat := self._take("repeat"):
                item = Repeat(item, *_bounds(repeat[0]))
            items.append(item)
        return tuple(items)

    def _item(self, token: re.Match[str]) -> Node:
        text = token[0]
        if token["name"]:
            return Reference(text)
        if token["token"]:
            return Token(text)
        if token["text"]:
            return re.sub(_ESCAPE, lambda escape: chr(_code(escape[0])), text[1:-1])
        if token["set"]:
            pairs = _RANGE.findall(text[1:-1].removeprefix("^"))
            ranges = tuple((_code(first), _code(last or first)) for first, last in pairs)
            if text == "[]" or any(first > last for first, last in ranges):
                raise ValueError(f"`{text[:40]}` has an empty range")
            return Characters(ranges, negated=text[1] == "^")
        if text == ".":
            return Characters((), negated=True)
        group = self._choice()
        if not self._take(")"):
            raise ValueError("a `)` is missing")
        return group


def _bounds(text: str) -> tuple[int, int | None]:
    if text in _REPEATS:
        return _REPEATS[text]
    least, comma, most = text[1:-1].partition(",")
    if most.strip() and int(most) < int(least):
        raise ValueError(f"`{text}` ends before it begins")
    return int(least), int(most) if most.strip() else None if comma else int(least)


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    if len(character) == 2 and character[1].isalnum():
        if character[1] not in _ESCAPES:
            raise ValueError(f"the escape `{character}` is unknown")
        return ord(_ESCAPES[character[1]])
    return ord(character[-1])
