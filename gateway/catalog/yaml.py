"""YAML as LocalAI reads it, within bounds.

PyYAML supplies the events. The values are built here, because its own builder recurses without a limit,
expands aliases without one, and follows YAML 1.1, where `language: no` is a boolean and `1e-5` is text.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Final

import yaml

from gateway.errors import YardError
from gateway.files import decode_text

MAX_BYTES: Final = 32 * 1024**2
MAX_DEPTH: Final = 64
# Aliases may repeat this many values and characters in all.
MAX_ALIASED: Final = 8_000_000
_MAX_QUOTE_REPAIRS: Final = 64
_VALUE_WEIGHT: Final = 16

_PARSER: Final = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS: Final = frozenset(("", "~", "null", "Null", "NULL"))
_BOOLEANS: Final = {word: word[0] in "tT" for word in ("true", "True", "TRUE", "false", "False", "FALSE")}
_INTEGER: Final = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_FLOAT: Final = re.compile(r"[-+]?([0-9]{1,19}\.[0-9]*|\.[0-9]+|[0-9]{1,3}(?=[eE]))([eE][-+]?[0-9]{1,2})?")
_MERGE: Final = object()
_NO_KEY: Final = object()


class Section(dict[str, Any]):
    """A mapping that remembers the line number of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}
        # Where each value's text starts: the line after its key, for a block.
        self.text_lines: dict[str, int] = {}
        self.repeated: list[str] = []
        self.quoted: set[str] = set()


def load(source: str | bytes, where: object) -> Any:
    """Plain dicts, lists, text, numbers, booleans and None. Raises YardError naming `where` and a line."""
    return _load(source, where, located=False)


def load_located(source: str | bytes, where: object) -> Any:
    """Like `load`, but mappings are Sections and scalars keep their spelling, so `name: 3.10` stays whole."""
    return _load(source, where, located=True)


def with_types(value: Any) -> Any:
    """A part of `load_located`'s result, with numbers and booleans. In a list, quotes do not prevent that."""
    if isinstance(value, Section):
        return {key: item if key in value.quoted else with_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_types(item) for item in value]
    return _typed(value) if isinstance(value, str) else value


def config_error(where: object, line: int, cause: str, remedy: str) -> YardError:
    return YardError("model_config_invalid", f"{place(where, line)}: {cause}", remedy)


def place(where: object, line: int) -> str:
    return f"{where}, line {line}" if line else str(where)


def _load(source: str | bytes, where: object, located: bool) -> Any:
    if len(source) > MAX_BYTES:
        raise config_error(
            where, 0, f"the file is over {MAX_BYTES >> 20} MiB", "Check that it is a YAML file"
        )
    text = decode_text(source if isinstance(source, bytes) else source.encode(errors="replace"))
    for _ in range(_MAX_QUOTE_REPAIRS):
        try:
            return _Builder(where, located).build(text)
        except yaml.MarkedYAMLError as error:
            at = error.problem_mark.index if error.problem_mark else 0
            # Go's parser reads \' in double quotes as a quote, and real galleries rely on it.
            escape = text.find("\\'", max(at - 1, 0), at + 2)
            if escape < 0 or "escape" not in str(error.problem):
                raise _syntax_error(error, text, where) from None
            text = text[:escape] + text[escape + 1 :]
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
            raise config_error(where, line, "this is not text", "Save the file as UTF-8") from None
    raise config_error(where, 0, "too many quotes are escaped as \\'", "Remove the backslashes")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, where: object) -> YardError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    cause, remedy = f"invalid YAML: {error.problem}", "Correct the line"
    if error.context_mark and error.context_mark.line + 1 != line:
        if "block" in str(error.context):
            remedy = "Check the line's indentation"
        else:
            # An unclosed quote or bracket is noticed long after the line that has it.
            cause += f" by line {line} ({error.context})"
            line = error.context_mark.line + 1
    lines = text.split("\n")
    near = "\n".join(lines[max(line - 2, 0) : line + 1])
    if re.search(r"^ *\t", near, re.MULTILINE):
        remedy = "Indent with spaces, not tabs"
    elif "\xa0" in near:
        remedy = "Replace the no-break spaces around this line, which come from web pages, with plain ones"
    elif re.search(r"^```", near, re.MULTILINE):
        remedy = "Remove the Markdown fence (```)"
    elif "escape" in cause or "hexdecimal" in cause:
        remedy = "Put text that holds backslashes in single quotes"
    return config_error(where, line, cause, remedy)


def _typed(text: str) -> Any:
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


@dataclass
class _Open:
    """A list or mapping whose end has not been read."""

    value: Any
    anchor: str | None
    weight_before: int
    height: int = 1
    key: Any = _NO_KEY
    key_line: int = 0
    merged: set[str] = field(default_factory=set)


class _Builder:
    def __init__(self, where: object, located: bool) -> None:
        self._where = where
        self._located = located
        self._stack: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._weight = 0
        self._aliased = 0
        self._document: Any = None

    def build(self, text: str) -> Any:
        event: Any
        for event in yaml.parse(text, _PARSER):
            kind = type(event)
            if kind is yaml.ScalarEvent:
                self._scalar(event)
            elif kind is yaml.MappingStartEvent:
                self._open(Section() if self._located else {}, event)
            elif kind is yaml.SequenceStartEvent:
                self._open([], event)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self._close(event)
            elif kind is yaml.AliasEvent:
                self._alias(event)
        return self._document

    def _fail(self, event: Any, cause: str, remedy: str) -> YardError:
        return config_error(self._where, event.start_mark.line + 1, cause, remedy)

    def _check_tag(self, event: Any) -> None:
        if event.tag and not re.fullmatch(r"!|.*:(merge|str|int|float|bool|null|map|seq)", event.tag):
            raise self._fail(event, f"the tag {event.tag[:60]!r} is not supported", "Remove it, or quote it")

    def _scalar(self, event: Any) -> None:
        self._check_tag(event)
        value = text = event.value
        is_key = self._stack and self._stack[-1].key is _NO_KEY and type(self._stack[-1].value) is not list
        if not event.style and not (event.tag or "").endswith(":str"):
            if is_key:
                value = _MERGE if text == "<<" else text
            elif text in _NULLS:
                value = None
            elif not self._located:
                value = _typed(text)
        self._weight += _VALUE_WEIGHT + len(text)
        if event.anchor:
            self._anchors[event.anchor] = (value, _VALUE_WEIGHT + len(text), 0)
        self._add(value, event, 0)

    def _open(self, value: Any, event: Any) -> None:
        self._check_tag(event)
        self._check_depth(1, event)
        self._stack.append(_Open(value, event.anchor, self._weight))
        self._weight += _VALUE_WEIGHT

    def _check_depth(self, height: int, event: Any) -> None:
        if len(self._stack) + height > MAX_DEPTH:
            raise self._fail(event, f"values are nested over {MAX_DEPTH} deep", "Flatten them")

    def _close(self, event: Any) -> None:
        done = self._stack.pop()
        if done.anchor:
            self._anchors[done.anchor] = (done.value, self._weight - done.weight_before, done.height)
        self._add(done.value, event, done.height)

    def _alias(self, event: Any) -> None:
        if event.anchor not in self._anchors:
            cause = f"the alias *{event.anchor} names no finished anchor"
            raise self._fail(event, cause, "Define the anchor above it, or quote the text")
        value, weight, height = self._anchors[event.anchor]
        self._check_depth(height, event)
        self._weight += weight
        self._aliased += weight
        if self._aliased > MAX_ALIASED:
            raise self._fail(event, "aliases expand to over 8 MB", "Nest fewer aliases")
        self._add(value, event, height)

    def _add(self, value: Any, event: Any, height: int) -> None:
        if not self._stack:
            if self._document is not None and value is not None:
                raise self._fail(event, "the file holds a second document", "Use a list, or two files")
            self._document = self._document if value is None else value
            return
        top = self._stack[-1]
        top.height = max(top.height, height + 1)
        if type(top.value) is list:
            top.value.append(None if value is _MERGE else value)
        elif top.key is not _NO_KEY:
            if top.key is _MERGE:
                self._merge(top, value, event)
            else:
                self._set(top, None if value is _MERGE else value, event)
            top.key = _NO_KEY
        elif isinstance(value, dict | list):
            raise self._fail(event, "a key must be text", "Put a value that starts with { or [ in quotes")
        else:
            top.key, top.key_line = value if value is _MERGE else str(value), event.start_mark.line + 1

    def _set(self, top: _Open, value: Any, event: Any) -> None:
        if self._located:
            if top.key in top.value and top.key not in top.merged:
                top.value.repeated.append(top.key)
            top.merged.discard(top.key)
            top.value.lines[top.key] = top.key_line
            if style := getattr(event, "style", None):
                top.value.quoted.add(top.key)
            is_block = style in ("|", ">")
            top.value.text_lines[top.key] = event.start_mark.line + 1 + is_block
        top.value[top.key] = value

    def _merge(self, top: _Open, value: Any, event: Any) -> None:
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise self._fail(event, "only a mapping can be merged with <<", "Correct the alias")
            for key in [key for key in source if key not in top.value]:
                top.value[key] = source[key]
                top.merged.add(key)
                if isinstance(source, Section):
                    top.value.lines[key] = source.lines[key]
                    top.value.text_lines[key] = source.text_lines[key]
