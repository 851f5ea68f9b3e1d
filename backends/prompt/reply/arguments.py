"""Arguments that a model does not write as JSON, turned into JSON as they arrive."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from backends.prompt.formats import GEMMA_QUOTE, CallFormat, Tags
from backends.prompt.refusals import strict_json
from backends.prompt.reply.scanner import Parse, Scanner, Sink, discard

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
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
        return types_of(_target(reference, root), root, depth + 1)
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(branches, list):
        return set().union(*(types_of(branch, root, depth + 1) for branch in branches[:16]))
    return {"any"}


def resolved(schema: Any, root: Mapping[str, Any], kind: str, depth: int = 0) -> Mapping[str, Any]:
    """The part of a schema that describes values of the JSON type `kind`."""
    if not isinstance(schema, dict) or depth > 4:
        return {}
    if isinstance(reference := schema.get("$ref"), str):
        return resolved(_target(reference, root), root, kind, depth + 1)
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if "type" in schema or not isinstance(branches, list):
        return schema
    branch = next((each for each in branches[:16] if kind in types_of(each, root)), None)
    return resolved(branch, root, kind, depth + 1)


def _target(reference: str, root: Mapping[str, Any]) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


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


def typed_json(text: str, types: set[str]) -> str:
    """A number is passed on as it was written, since it may be too large for a float."""
    is_number = "string" not in types and _NUMBER.fullmatch(text.strip())
    return text.strip() if is_number else dump(typed_value(text, types))


def escaping(sink: Sink) -> Sink:
    return lambda text: sink(dump(text)[1:-1])


def tagged_arguments(
    scan: Scanner, row: CallFormat, tags: Tags, parameters: Mapping[str, Any], exact: bool, sink: Sink
) -> Parse[None]:
    """Read arguments up to the end of the call, which stays unread. With `exact`, a grammar wrote them."""
    # Left free, a model may skip the first of the markers that end a call.
    followers = (tags.open, *row.call_close.split())
    required = parameters.get("required")
    missing = list(required) if isinstance(required, list) else []
    lead, read_to = "{", scan.position
    while (marker := (yield from scan.until(followers, discard))) == tags.open:
        key = (yield from scan.before((tags.middle[0],))).strip()
        types = parameter_types(parameters, key)
        if (yield from scan.skip(tags.middle)):
            types = {"string"} if tags.json_middle and types == {"any"} else types
        elif tags.json_middle and (yield from scan.skip_pattern(tags.json_middle)):
            types = {"any"}
        else:
            continue
        own_line = tags.middle.endswith("\n") and (yield from scan.take("\n"))
        gap = "\n" if own_line and tags.close.endswith("\n") else ""
        closers = [tags.close.rstrip() + gap, tags.close.strip() + gap]
        if tags.cdata and (yield from scan.take("<![CDATA[")):
            closers = ["]]>" + closers[0], *closers]
        sink(f"{lead}{dump(key)}: ")
        lead = ", "
        if types == {"string"}:
            sink('"')
            closed = yield from _raw_value(scan, closers, followers, escaping(sink))
            sink('"' if closed else "")
        else:
            pieces: list[str] = []
            if exact and not types & {"string", "any"} and (yield from scan.peek()) in ("{", "["):
                yield from scan.json_value(pieces.append)
            closed = yield from _raw_value(scan, closers, followers, pieces.append)
            sink(typed_json("".join(pieces), types) if closed else "")
        if not closed:
            return
        missing, read_to = [each for each in missing if each != key], scan.position
    scan.position -= len(marker)
    if not marker:
        # A reply may end without the call's closing tag, but not before or within an argument.
        rest = scan.text[read_to:].strip()
        is_closing = any(follower.startswith(rest) for follower in followers[1:])
        if missing or (tags.open.startswith(rest[: len(tags.open)]) and not is_closing):
            return
    sink("{}" if lead == "{" else "}")


def _raw_value(scan: Scanner, closers: Sequence[str], followers: Sequence[str], sink: Sink) -> Parse[bool]:
    """Pass on text up to a closer that a follower comes after, or that the reply ends with."""
    while closer := (yield from scan.until(closers, sink)):
        start = scan.position - len(closer)
        while (yield from scan.peek()) in (" ", "\t", "\r", "\n"):
            scan.position += 1
        for follower in followers:
            if (yield from scan.take(follower)):
                scan.position -= len(follower)
                return True
        rest = scan.text[scan.position :] if scan.ended else None
        if rest is not None and any(follower.startswith(rest) for follower in followers):
            return True
        # The true closer may overlap this one.
        scan.position = start + 1
        sink(closer[0])
    return False


def gemma_arguments(scan: Scanner, sink: Sink) -> Parse[None]:
    """Gemma writes JSON with bare keys, and with a token of its own for quotes."""
    brackets: list[str] = []
    previous = ""
    while char := (yield from scan.next_visible()):
        if (yield from scan.take(GEMMA_QUOTE)):
            sink('"')
            sink('"' if (yield from scan.until((GEMMA_QUOTE,), escaping(sink))) else "")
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
