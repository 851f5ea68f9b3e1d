"""Reads a .env file. python-dotenv splits it into names and values, and variables are expanded here.

The library's own expansion skips `$NAME`, and puts nothing in place of an unset variable without saying so.
"""

import io
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from dotenv.parser import parse_stream

from gateway.errors import YardError
from gateway.files import decode_text

MAX_BYTES: Final = 1 << 20
_BRACED: Final = r"\$\{(?P<braced>\w+)(?:(?P<operator>:?[-?])(?P<default>[^{}]*))?\}|(?P<unknown>\$\{)"
# A small letter after `$` is more often part of a password or a template, except at the value's start.
_BARE: Final = r"(?P<escaped>\\\$)|(?<!\$)\$(?P<bare>[A-Z][A-Z0-9_]*\b|(?<=^\$)[A-Za-z]\w*)"
_COMMAND: Final = r"(?P<command>\$\((?=.*\))|^`.*`$)"
# What stands beside a variable in a list, a path or a URL. Elsewhere, `$` may be part of a password.
_SEPARATORS: Final = ' ",/:-'


@dataclass(frozen=True)
class Value:
    text: str
    # Why `text` is not what its writer meant. It never quotes the value, which may be a secret.
    flaw: str = ""
    # A line that plainly sets nothing, as `API_KEY=` does in a template.
    is_placeholder: bool = False


@dataclass
class EnvFile:
    values: dict[str, Value] = field(default_factory=dict)
    # The statements that set nothing because of their syntax, by line.
    unreadable: dict[int, str] = field(default_factory=dict)


def read_env_file(path: Path, outside: Mapping[str, Value]) -> EnvFile | None:
    """None if there is no such file. A value may use the lines above it, and the variables of `outside`."""
    if (text := _text_of(path)) is None:
        return None
    # LocalAI and Compose also read `NAME: value`.
    text = re.sub(r"(?m)^([ \t]*[A-Z][A-Z0-9_]*)[ \t]*:", r"\1=", text)
    file, known = EnvFile(), dict(outside)
    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        if binding.error or (binding.key and binding.value is None and not binding.key.isidentifier()):
            blank_lines = binding.original.string.removesuffix(statement).count("\n")
            file.unreadable[binding.original.line + blank_lines] = statement
        elif binding.key and binding.value is None:
            file.values.setdefault(binding.key.upper(), Value(""))
        elif binding.key and binding.value is not None:
            name = binding.key.upper()
            if binding.value.strip():
                is_single_quoted = statement.partition("=")[2].lstrip().startswith("'")
                value = _expand(binding.value, known, is_single_quoted)
            else:
                value = Value("", is_placeholder=file.values.get(name, Value("", "", True)).is_placeholder)
            file.values[name] = known[binding.key] = value
    return file


def _text_of(path: Path) -> str | None:
    try:
        mode = path.stat().st_mode
        # Many people call their virtual environment .env, and some link it to /dev/null.
        if stat.S_ISDIR(mode) or stat.S_ISCHR(mode):
            return None
        if not stat.S_ISREG(mode):
            raise YardError("invalid_request", f"{path} is not a regular file", "Put a text file there")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        is_hidden = isinstance(error, PermissionError) and os.path.isdir(path.parent)
        if not is_hidden and not os.path.lexists(path):
            return None
        remedy = "Check what it links to" if os.path.islink(path) else "Check its permissions"
        raise YardError("invalid_request", f"{path} cannot be read ({error.strerror})", remedy) from None
    if len(data) > MAX_BYTES:
        raise YardError("invalid_request", f"{path} is larger than 1 MiB", "Shorten it")
    if "\0" in (text := decode_text(data)):
        raise YardError("invalid_request", f"{path} is not text", "Save the file as UTF-8")
    return text


def _expand(text: str, known: Mapping[str, Value], is_single_quoted: bool) -> Value:
    flaws, length = [], 0

    def replace(match: re.Match[str]) -> str:
        nonlocal length
        parts = match.groupdict()
        if parts.get("escaped"):
            return "$"
        # An empty slice, at either end of the value, is in every string.
        starts_word = text[match.start() - 1 : match.start()] in _SEPARATORS
        is_word = starts_word and text[match.end() : match.end() + 1] in _SEPARATORS
        if parts.get("command") and starts_word:
            flaws.append("holds a command, which only a shell would run")
        if parts["unknown"] and starts_word:
            flaws.append("holds a ${ that does not start ${NAME} or ${NAME:-default}")
        if not (name := parts["braced"] or parts.get("bare")):
            return match[0]
        value = known.get(name)
        if not (value or parts["braced"] or is_word):
            return match[0]
        if not (value and value.text.strip()):
            if parts["operator"] in ("-", ":-"):
                value = _expand(parts["default"], known, is_single_quoted)
            else:
                flaws.append(f"uses the variable {name}, which is {'empty' if value else 'not set'}")
                return "" if parts["braced"] or value else match[0]
        # Each line could double the one before it.
        if (length := length + len(value.text)) > MAX_BYTES:
            flaws.append("expands to more than 1 MiB")
            return ""
        if value.flaw:
            flaws.append(value.flaw)
        return value.text

    expanded = re.sub(_BRACED if is_single_quoted else f"{_BRACED}|{_BARE}|{_COMMAND}", replace, text)
    return Value(expanded, flaws[0] if flaws else "")
