"""Reads Ollama's Modelfiles."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from gateway.catalog import yaml
from gateway.catalog.watch import read_small
from gateway.files import decode_text
from gateway.gallery.ollama.manifest import MAX_BYTES
from gateway.gallery.ollama.parameters import NO_MESSAGES, Customization

_WITH_A_NAME: Final = ("PARAMETER", "MESSAGE")
_INSTRUCTIONS: Final = (
    *("FROM", "SYSTEM", "TEMPLATE", "ADAPTER", "DRAFT", *_WITH_A_NAME),
    *("LICENSE", "REQUIRES", "RENDERER", "PARSER"),
)
_COMMENT: Final = re.compile(r"\s#.*")


@dataclass(frozen=True)
class Instruction:
    line: int
    word: str
    # The parameter's name, or the message's role.
    name: str
    value: str


@dataclass
class Modelfile:
    customization: Customization = field(default_factory=Customization)
    # The FROM, ADAPTER and DRAFT lines, which name other files or models.
    references: list[Instruction] = field(default_factory=list)


def read(path: Path) -> Modelfile:
    """Raises YardError, naming the line."""
    modelfile = Modelfile()
    custom = modelfile.customization
    for each in _instructions(decode_text(read_small(path, MAX_BYTES)), path):
        if each.word in ("FROM", "ADAPTER", "DRAFT"):
            modelfile.references.append(each)
        elif each.word == "SYSTEM":
            custom.set_system(each.value)
        elif each.word == "TEMPLATE":
            custom.set_template(each.value, str(path), each.line)
        elif each.word == "MESSAGE":
            custom.warnings.append(NO_MESSAGES)
        elif each.word in ("RENDERER", "PARSER"):
            custom.warnings.append(f"{each.word} is ignored; the chat template takes its place")
        elif each.word == "PARAMETER":
            try:
                custom.set_parameter(each.name, each.value if each.name == "stop" else _scalar(each.value))
            except ValueError as error:
                raise yaml.config_error(path, each.line, f"{each.name}: {error}", "Correct it") from None
    if not any(each.word == "FROM" for each in modelfile.references):
        raise yaml.config_error(path, 0, "there is no FROM line", "Name a GGUF file or a model after FROM")
    return modelfile


def _instructions(text: str, path: Path) -> Iterator[Instruction]:
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        word, rest = _first_word(line)
        if not word or word.startswith("#"):
            continue
        if (word := word.upper()) not in _INSTRUCTIONS:
            cause = f"{line.strip()[:40]!r} is not an instruction of a Modelfile"
            remedy = f'Start the line with one of {", ".join(_INSTRUCTIONS)}; put longer texts in """'
            raise yaml.config_error(path, number, cause, remedy)
        name, rest = _first_word(rest) if word in _WITH_A_NAME else ("", rest)
        if not rest:
            raise yaml.config_error(path, number, f"{word} {name}".strip() + " has no value", "Add one")
        if (value := _value(rest, lines)) is None:
            raise yaml.config_error(path, number, "the quote is not closed", "Close it at the end of a line")
        if word in ("FROM", "ADAPTER", "DRAFT") and not rest.startswith('"'):
            value = _COMMENT.sub("", value).rstrip()
        yield Instruction(number, word, name.lower(), value)


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = [*text.split(maxsplit=1), "", ""]
    return word, rest


def _value(first: str, lines: Iterator[tuple[int, str]]) -> str | None:
    """A quoted value goes on until a line ends with its quote. It has no escapes."""
    quote = next((each for each in ('"""', '"') if first.startswith(each)), "")
    if not quote:
        return first.rstrip()
    parts = [first.removeprefix(quote)]
    while not parts[-1].rstrip().endswith(quote):
        if (following := next(lines, None)) is None:
            return None
        parts.append(following[1])
    return "\n".join(parts).rstrip().removesuffix(quote)


def _scalar(text: str) -> Any:
    text = _COMMENT.sub("", text).strip()
    # Only where no spelling is lost: 4.000 may mean four thousand.
    with suppress(ValueError, RecursionError):
        if json.dumps(value := json.loads(text.lower())) == text.lower():
            return value
    return text
