"""Arguments written as nested XML elements, turned into JSON as they arrive."""

from collections.abc import Mapping
from typing import Any, Final

from backends.prompt.reply.arguments import dump, escaping, resolved, typed_json, types_of
from backends.prompt.reply.scanner import Parse, Scanner, Sink

# Deeper elements are kept as text, so that a reply cannot exhaust the stack.
_MAX_DEPTH: Final = 64


class ElementReader:
    """Only the schema tells the text `1` from the number, or an empty list from an empty string."""

    def __init__(self, scan: Scanner, prefix: str, parameters: Mapping[str, Any], sink: Sink) -> None:
        self._scan = scan
        self._open = prefix + "<"
        self._parameters = parameters
        self._sink = sink

    def arguments(self) -> Parse[bool]:
        """Read up to the closing tag of the call, which stays unread."""
        return self._children(self._parameters, "object", 0)

    def _children(self, schema: Any, kind: str, depth: int) -> Parse[bool]:
        scan, schema = self._scan, resolved(schema, self._parameters, kind)
        self._sink("[" if kind == "array" else "{")
        comma = ""
        while (yield from scan.next_visible()) and (yield from self._at_child()):
            scan.position += len(self._open)
            key = yield from scan.before((">",))
            if not (yield from scan.take(">")):
                return False
            self._sink(comma if kind == "array" else f"{comma}{dump(key)}: ")
            comma = ", "
            properties = schema.get("properties")
            child = properties.get(key) if isinstance(properties, dict) else None
            child = schema.get("items") if kind == "array" else child or schema.get("additionalProperties")
            if not (yield from self._value(key, child, depth + 1)):
                return False
        if closed := (yield from self._at(self._open + "/")):
            self._sink("]" if kind == "array" else "}")
        return closed

    def _value(self, key: str, schema: Any, depth: int) -> Parse[bool]:
        scan, close = self._scan, f"{self._open}/{key}>"
        types = types_of(schema, self._parameters)
        if types == {"string"}:
            self._sink('"')
            closed = yield from scan.until((close,), escaping(self._sink))
            self._sink('"' if closed else "")
            return bool(closed)
        if depth < _MAX_DEPTH and types & {"object", "array", "any"} and (yield from self._at_child()):
            is_list = bool(types & {"array", "any"}) and (yield from self._at(self._open + "item>"))
            closed_children = yield from self._children(schema, "array" if is_list else "object", depth)
            return closed_children and (yield from scan.take(close))
        pieces: list[str] = []
        if not (yield from scan.until((close,), pieces.append)):
            return False
        if not (text := "".join(pieces)) and "string" not in types:
            text = "[]" if "array" in types else "{}" if "object" in types else ""
        self._sink(typed_json(text, types))
        return True

    def _at_child(self) -> Parse[bool]:
        return (yield from self._at(self._open)) and not (yield from self._at(self._open + "/"))

    def _at(self, literal: str) -> Parse[bool]:
        if found := (yield from self._scan.take(literal)):
            self._scan.position -= len(literal)
        return found
