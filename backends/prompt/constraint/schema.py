"""A JSON schema as the grammar can enforce it, and a check of the finished reply for the rest."""

import json
from itertools import permutations
from math import perm
from typing import Any, Final
from urllib.parse import quote

from backends.prompt.budget import check_time
from backends.prompt.constraint.numbers import narrow_bounds
from backends.prompt.constraint.strings import narrow_format, respelt, without_lookaround
from backends.prompt.refusals import invalid, strict_json

MAX_SCHEMA_CHARS: Final = 1 << 20
_MAX_DEPTH: Final = 64
_MAX_PERMUTED_VALUES: Final = 5
# What listing the orders of sets, and the keys of `propertyNames`, may add to one schema: 16 sets of five.
_MAX_LISTED_ARRAYS: Final = 5300
_MAX_LISTED_CHARS: Final = 1 << 19

_SUBSCHEMA: Final = (
    "items",
    "additionalItems",
    "additionalProperties",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
)
_SUBSCHEMAS_BY_NAME: Final = ("properties", "patternProperties", "$defs", "definitions")
_NOT_IN_GRAMMAR: Final = frozenset(
    """uniqueItems contains minContains maxContains not if then else dependentRequired dependentSchemas
    dependencies propertyNames unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
)
_NOTES: Final = ("title", "description", "default", "examples", "discriminator", "x-guidance")


class Schema:
    """`enforced` accepts only what the schema does, but for the keywords in `deferred`."""

    def __init__(self, source: Any, param: str, *, checks: bool = True) -> None:
        self.param = param
        self.deferred: set[str] = set()
        # Formats that mean nothing to a validator, such as `password`.
        self.unknown_formats: set[str] = set()
        self._source = source
        self._may_close = not _merges_objects(source)
        self._listed_arrays = self._listed_chars = 0
        enforced = self._convert(source, 0)
        if enforced is False:
            raise invalid(f"No value fits the schema in `{param}`", "Correct the schema", param=param)
        self.enforced: dict[str, Any] = {} if enforced is True else enforced
        self._checker = None
        if self.deferred and checks:
            from backends.prompt.constraint.checker import Checker

            self._checker = Checker(source, param)

    @classmethod
    def parse(cls, text: str, param: str) -> "Schema":
        if len(text) > MAX_SCHEMA_CHARS:
            cause = f"The schema in `{param}` has {len(text)} characters, and the limit is {MAX_SCHEMA_CHARS}"
            raise invalid(cause, "Send a smaller schema", param=param)
        try:
            source = strict_json(text or "{}")
        except ValueError as error:
            raise invalid(
                f"The schema in `{param}` is not JSON: {error}", "Correct the schema", param=param
            ) from None
        if not isinstance(source, dict | bool):
            raise invalid(f"The schema in `{param}` is not a JSON object", "Correct the schema", param=param)
        return cls(source, param)

    def check(self, reply: str) -> None:
        if self._checker:
            self._checker.check(reply)

    def _convert(self, source: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            cause = f"The schema in `{self.param}` is nested more than {_MAX_DEPTH} deep"
            raise invalid(cause, "Flatten it with `$defs`", param=self.param)
        if isinstance(source, list):
            return [self._convert(item, depth + 1) for item in source]
        if not isinstance(source, dict):
            return source
        check_time()
        if source.get("not") in ({}, True):
            return False
        node = {key: value for key, value in source.items() if key not in _NOTES}
        self._narrow(node)
        for key, value in node.items():
            if key in _SUBSCHEMA:
                node[key] = self._convert(value, depth + 1)
            elif key in _SUBSCHEMAS_BY_NAME and isinstance(value, dict):
                node[key] = {name: self._convert(item, depth + 1) for name, item in value.items()}
        self._defer(node)
        return node

    def _narrow(self, node: dict[str, Any]) -> None:
        """Rewrite keywords as stricter ones that a grammar has."""
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("propertyNames") in ({}, True, {"type": "string"}):
            del node["propertyNames"]
        if unknown := narrow_format(node):
            self.unknown_formats.add(unknown)
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = respelt(pattern)
        narrow_bounds(node)
        if not self._may_close:
            return
        if node.get("uniqueItems") is True and not node.keys() & {"enum", "const", "prefixItems"}:
            self._narrow_set(node)
        if isinstance(names := node.get("propertyNames"), dict) and not node.keys() & _SUBSCHEMAS_BY_NAME[:2]:
            self._narrow_names(node, self._resolved(names))
        if isinstance(properties := node.get("properties"), dict) and "minProperties" not in node:
            # Left open, an object lets a small model invent keys until its tokens run out.
            node.setdefault("type", "object")
            required = node.get("required", [])
            if isinstance(required, list) and all(
                isinstance(key, str) and key in properties for key in required
            ):
                node.setdefault("additionalProperties", False)

    def _narrow_set(self, node: dict[str, Any]) -> None:
        """List each order of each subset of a small enum. A grammar has no other way to rule out repeats."""
        items, least, most = (
            node.get("items"),
            node.get("minItems", 0),
            node.get("maxItems", _MAX_PERMUTED_VALUES),
        )
        if not (isinstance(items, dict) and isinstance(least, int) and isinstance(most, int)):
            return
        target = self._resolved(items)
        if not isinstance(values := target.get("enum"), list) or len(values) > _MAX_PERMUTED_VALUES:
            return
        values = [value for index, value in enumerate(values) if value not in values[:index]]
        sizes = range(max(least, 0), min(most, len(values)) + 1)
        arrays = self._listed_arrays + sum(perm(len(values), size) for size in sizes)
        chars = self._listed_chars + (arrays - self._listed_arrays) * len(json.dumps(values))
        if not sizes or arrays > _MAX_LISTED_ARRAYS or chars > _MAX_LISTED_CHARS:
            return
        self._listed_arrays, self._listed_chars = arrays, chars
        node["enum"] = [list(order) for size in sizes for order in permutations(values, size)]
        del node["uniqueItems"]
        # llguidance would intersect `items` with each array, which takes it seconds or passes its limits.
        if _is_only_enum(target) and (target is items or items.keys() <= {"$ref", *_NOTES}):
            for key in ("items", "minItems", "maxItems"):
                node.pop(key, None)

    def _narrow_names(self, node: dict[str, Any], names: dict[str, Any]) -> None:
        value = node.get("additionalProperties", True)
        if isinstance(names.get("enum"), list):
            self._listed_chars += len(names["enum"]) * len(json.dumps(value))
            if self._listed_chars <= _MAX_LISTED_CHARS:
                properties = dict.fromkeys(map(str, names["enum"]), value)
                node.update(properties=properties, additionalProperties=False)
        elif isinstance(pattern := names.get("pattern"), str) and without_lookaround(pattern) == pattern:
            node.update(patternProperties={pattern: value}, additionalProperties=False)

    def _resolved(self, schema: dict[str, Any]) -> dict[str, Any]:
        _, _, path = str(schema.get("$ref", "")).partition("#/")
        group, _, name = path.partition("/")
        definitions = self._source.get(group)
        target = definitions.get(name) if isinstance(definitions, dict) else None
        return target if isinstance(target, dict) else schema

    def _defer(self, node: dict[str, Any]) -> None:
        """Remove what a grammar cannot say, and note it for the check."""
        for key in node.keys() & _NOT_IN_GRAMMAR:
            del node[key]
            self.deferred.add(key)
        if "oneOf" in node:
            self.deferred.add("oneOf")
            branches = node.pop("oneOf")
            node.setdefault("anyOf", branches)
        if isinstance(reference := node.get("$ref"), str):
            # Generators leave names such as `Page[Pet]` unescaped, which a URI may not have.
            node["$ref"] = quote(reference.replace("/oneOf/", "/anyOf/"), safe="#/$%:@!&'()*+,;=?")
        if (
            isinstance(pattern := node.get("pattern"), str)
            and (looser := without_lookaround(pattern)) != pattern
        ):
            self.deferred.add("pattern")
            node["pattern"] = looser
        # The grammar counts keys without seeing repeats, and cannot count optional ones.
        for key in node.keys() & {"minProperties", "maxProperties"}:
            self.deferred.add(key)
            properties, required = node.get("properties"), node.get("required")
            if isinstance(properties, dict) and len(properties) > len(
                required if isinstance(required, list) else ()
            ):
                del node[key]


def _is_only_enum(schema: dict[str, Any]) -> bool:
    """Whether each of its `enum` values fits the rest of it."""
    kinds = {"string": (str,), "integer": (int,), "number": (int, float)}.get(str(schema.get("type")), ())
    fits = "type" not in schema or all(type(value) in kinds for value in schema["enum"])
    return fits and schema.keys() <= {"enum", "type", *_NOTES}


def _merges_objects(source: Any) -> bool:
    """Whether some object is described in two places, so that closing one would shut the other out."""
    pending = [source]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            parts = sum(key in node for key in ("anyOf", "oneOf", "$ref"))
            parts += len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
            if parts + bool(node.keys() & {"properties", "required"}) > 1:
                return True
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return False
