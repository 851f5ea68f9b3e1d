"""Arguments that a model does not write as JSON, turned into JSON as they arrive."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from backends.prompt.formats import GEMMA_QUOTE, Tags
from backends.prompt.refusals import strict_json
from backends.prompt.reply.scanner import Parse, Scanner, Sink, discard

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def types_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> set[str]:
    """The JSON types that a schema allows; "any" where it does not say."""
    if not isinstance(schema, dict) or depth > 4:
        return {"any"}
    if isinstance(kind := schema.get("type"), str | list):
        return {kind} if isinstance(kind, str) else set(map(str, kind))
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return {_TYPE_NAMES.get(type(value), "null") for value in values}
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return types_of(target, root, depth + 1)
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(branches, list):
        return set().union(*(types_of(branch, root, depth + 1) for branch in branches[:16]))
    return {"any"}


def parameter_types(parameters: Mapping[str, Any], key: str) -> set[str]:
    properties = parameters.get("properties")
    return types_of(properties.get(key) if isinstance(properties, dict) else None, parameters)


def typed_value(text: str, types: set[str]) -> Any:
    """What raw text stands for. Models also write Python's `True` and `['a']`."""
    for parse in (strict_json, ast.literal_eval):
        try:
            value = strict_json(json.dumps(parse(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        kind = _TYPE_NAMES.get(type(value), "null")
        allowed = kind in types or (kind == "integer" and "number" in types)
        return value if "string" not in types or (allowed and kind != "string") else text
    return text


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(dump(text)[1:-1])


def tagged_arguments(
    scan: Scanner, tags: Tags, end: str, parameters: Mapping[str, Any], exact: bool, sink: Sink
) -> Parse[None]:
    """Read arguments up to the marker `end`, which stays unread. With `exact`, a grammar wrote them."""
    closers = (tags.close.rstrip(), tags.close.strip())
    lead = "{"
    while (marker := (yield from scan.until((tags.open, end), discard))) == tags.open:
        key = (yield from scan.before((tags.middle[0],))).strip()
        types = parameter_types(parameters, key)
        if tags.json_middle and (yield from scan.skip(tags.json_middle)):
            types = {"any"}
        elif not (yield from scan.skip(tags.middle)):
            continue
        elif tags.json_middle and types == {"any"}:
            types = {"string"}
        if tags.middle.endswith("\n"):
            yield from scan.take("\n")
        sink(f"{lead}{dump(key)}: ")
        lead = ", "
        if types == {"string"}:
            sink('"')
            closed = yield from scan.until(closers, _escaping(sink))
            sink('"' if closed else "")
        else:
            pieces: list[str] = []
            if exact and "string" not in types and (yield from scan.peek()) in ("{", "["):
                yield from scan.json_value(pieces.append)
            closed = yield from scan.until(closers, pieces.append)
            sink(dump(typed_value("".join(pieces), types)) if closed else "")
        if not closed:
            return
    scan.position -= len(marker)
    sink("{}" if lead == "{" else "}")


def gemma_arguments(scan: Scanner, sink: Sink) -> Parse[None]:
    """Gemma writes JSON with bare keys, and with a token of its own for quotes."""
    brackets: list[str] = []
    previous = ""
    while char := (yield from scan.next_visible()):
        if (yield from scan.take(GEMMA_QUOTE)):
            sink('"')
            sink('"' if (yield from scan.until((GEMMA_QUOTE,), _escaping(sink))) else "")
        elif char == '"':
            yield from scan.json_value(sink)
        elif char in "{[]},:":
            scan.position += 1
            sink(char + " " if char in ",:" else char)
            if char in "{[":
                brackets.append(char)
            elif char in "]}":
                del brackets[-1:]
        elif brackets[-1:] == ["{"] and previous in "{,":
            sink(dump((yield from scan.before((":",))).strip()))
        else:
            sink(dump(typed_value((yield from scan.before((",", "}", "]"))).strip(), {"any"})))
        previous = char
        if not brackets:
            return
