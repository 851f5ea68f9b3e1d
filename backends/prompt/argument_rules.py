"""Grammar rules for arguments that a model does not write as JSON: in tags, in elements or as Python."""

import json
import re
from dataclasses import replace
from typing import Any, Final, NamedTuple

from backends.prompt.formats import CallFormat, Elements, Tags
from backends.prompt.grammar_rules import GrammarRules, SpecialTokens, regex, sequence
from backends.prompt.reply.arguments import dump, types_of

# Some models of a family write a line break between tags where their format has none.
TAG_GAP: Final = r'"\n"?'
_FREE_STRINGS: Final = ({"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]})
_NOT_STRING: Final = {"number", "boolean", "null", "array", "object"}
# Unlike Python's, these strings may span lines, as they do in the templates.
_QUOTED: Final = [rf"/{quote}([^{quote}\\]|\\[\\\x27\x22nrt])*{quote}/" for quote in (r"\x27", r"\x22")]


class Tag(NamedTuple):
    """One way to write an argument, from its key on. After `rule` comes free text if it `is_raw`."""

    rule: str
    is_raw: bool = False


def plain_object(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str], dict[str, Any]] | None:
    """The properties, required keys and definitions of a closed object that has no other rule."""
    properties, required = parameters.get("properties"), parameters.get("required", [])
    shared: dict[str, Any] = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    known = {"type", "properties", "required", "additionalProperties", "$schema", *shared}
    if parameters.keys() - known or parameters.get("additionalProperties") is not False:
        return None
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(parameters)):
        return None
    is_known = all(isinstance(key, str) and key in properties for key in required)
    return (properties, required, shared) if is_known else None


def spellings(tags: Tags) -> list[Tags]:
    return list(dict.fromkeys([tags, replace(tags, middle=tags.middle.replace("><", ">\n<"))]))


def _words(schema: Any) -> list[str]:
    """The strings of an enum, if each can stand raw between tags."""
    values = schema.get("enum") if isinstance(schema, dict) and schema.keys() <= {"type", "enum"} else None
    return values if values and all(isinstance(value, str) and "<" not in value for value in values) else []


class ArgumentRules(GrammarRules):
    """A method gives None where the notation cannot keep to the schema, so that JSON must."""

    def __init__(self, special: SpecialTokens) -> None:
        super().__init__(special)
        self._raw_lexemes: dict[str, str] = {}

    def _in_notation(self, row: CallFormat, parameters: dict[str, Any]) -> str | None:
        """The arguments in the schema's order, and the format's `arguments_end`."""
        plain = plain_object(parameters)
        if plain is None or not all(re.fullmatch(r"[\w.-]+", key) for key in plain[0]):
            return None
        properties, required, shared = plain
        if isinstance(tags := row.arguments, Tags):
            choices = {key: self._tags(tags, key, schema, shared) for key, schema in properties.items()}
            return self._tags_in_order(row, tags, choices, required) if all(choices.values()) else None
        if isinstance(row.arguments, Elements):
            children = self._children(row.arguments, parameters, shared)
            return None if children is None else f"{children} {self._literal(row.arguments_end)}"
        if row.arguments == "python":
            members = {key: self._keyword(key, schema, shared) for key, schema in properties.items()}
            return self._members(members, required, dump(", "))
        return None

    def _members(self, members: dict[str, str], required: list[str], separator: str) -> str:
        first: list[str] = []
        rest = ""
        can_be_empty = True
        for key, member in reversed(members.items()):
            rule = self._rule(member)
            first = [f"{rule} {rest}", *([] if key in required else first)]
            rest = self._rule(f"({separator} {rule}){'' if key in required else '?'} {rest}")
            can_be_empty = can_be_empty and key not in required
        return f"({' | '.join(first)}){'?' if can_be_empty else ''}" if first else ""

    def _keyword(self, key: str, schema: Any, shared: dict[str, Any]) -> str:
        schema = schema if isinstance(schema, dict) else {}
        values = [self._json({**schema, **shared})]
        values += [dump(f"'{word}'") for word in _words(schema) if repr(word) == f"'{word}'"]
        values += _QUOTED if schema in _FREE_STRINGS else []
        values += ['"True"', '"False"'] if schema == {"type": "boolean"} else []
        return f"{dump(key + '=')} ({' | '.join(values)})"

    def _children(self, elements: Elements, schema: dict[str, Any], shared: dict[str, Any]) -> str | None:
        if (plain := plain_object(schema)) is None:
            return None
        members = {}
        for key, child in plain[0].items():
            if not re.fullmatch(r"[\w.-]+", key) or not (rule := self._element(elements, key, child, shared)):
                return None
            members[key] = rule
        return self._members(members, plain[1], "")

    def _element(self, elements: Elements, key: str, schema: Any, shared: dict[str, Any]) -> str | None:
        opening, close = (f"{elements.prefix}<{slash}{key}>" for slash in ("", "/"))
        if schema in _FREE_STRINGS:
            return f"{self._literal(opening)} {self._text_through(close)}"
        if words := _words(schema):
            return f"({' | '.join(self._literal(opening + word + close) for word in words)})"
        if types_of(schema, shared) & {"string", "any"}:
            return None
        inner = self._children(elements, schema, shared) if schema.get("type") == "object" else None
        is_list = schema.get("type") == "array" and schema.keys() <= {"type", "items", "minItems", "maxItems"}
        is_list = is_list and schema.get("maxItems") != 0
        if is_list and (item := self._element(elements, "item", schema.get("items"), shared)):
            inner = f"{self._rule(item)}{{{schema.get('minItems', 0)},{schema.get('maxItems', '')}}}"
        inner = self._json({**schema, **shared}) if inner is None else inner
        return f"{self._literal(opening)} {inner} {self._literal(close)}"

    def _tags(self, tags: Tags, key: str, schema: Any, shared: dict[str, Any]) -> list[Tag]:
        """The ways to write one argument, or none if raw text cannot keep to the schema."""
        types, choices = types_of(schema, shared), []
        for middle in (spelling.middle for spelling in spellings(tags)):
            if not types & {"string", "any"}:
                kinds = sorted({"number" if kind == "integer" else kind for kind in types} & _NOT_STRING)
                heads = dict.fromkeys(key + (tags.json_middle or middle).replace("{type}", k) for k in kinds)
                value = self._json({**schema, **shared})
                choices += [Tag(f"{self._literal(head)} {value}") for head in heads]
            elif schema in _FREE_STRINGS:
                choices.append(Tag(self._literal(key + middle), is_raw=True))
            else:
                choices += [Tag(self._literal(key + middle + word)) for word in _words(schema)]
        return choices

    def _tags_in_order(
        self, row: CallFormat, tags: Tags, choices: dict[str, list[Tag]], required: list[str]
    ) -> str:
        # The rule for the arguments from one on, and whether they may all be left out.
        rest, can_end = "", True
        for key, ways in reversed(choices.items()):
            options = [f"{self._tag_through(row, tags, ways, tags.open)} {rest}"] if rest else []
            options += [self._tag_through(row, tags, ways, row.arguments_end)] if can_end else []
            options += [rest] if rest and key not in required else []
            rest, can_end = self._rule(" | ".join(options)), can_end and key not in required
        return self._first_tag(row, tags, rest, can_end)

    def _first_tag(self, row: CallFormat, tags: Tags, rest: str, can_end: bool) -> str:
        options = [f"{self._literal(tags.open)} {rest}"] if rest else []
        options += [f"{TAG_GAP} {self._literal(row.arguments_end)}"] if can_end else []
        return f"{TAG_GAP} ({' | '.join(options)})"

    def _tag_through(self, row: CallFormat, tags: Tags, ways: list[Tag], follower: str) -> str:
        """An argument and the marker after it, without which a closing tag is only text."""
        close = f"{self._literal(tags.close)} {TAG_GAP} {self._literal(follower)}"
        rules = (
            f"{way.rule} {self._raw_through(row, tags, follower) if way.is_raw else close}" for way in ways
        )
        return self._rule(" | ".join(rules))

    def _raw_through(self, row: CallFormat, tags: Tags, follower: str) -> str:
        """Free text, ending exactly where the reply's parser ends it. The lexer cannot look ahead."""
        gap = r"\n" if tags.middle.endswith("\n") and tags.close.endswith("\n") else ""
        followers = "|".join(map(regex, (tags.open, *row.call_close.split())))
        ending = rf"{regex(tags.close.strip())}{gap}[ \t\r\n]*({followers})"
        close, after = self._special.split(tags.close.lstrip()), self._special.split(follower)
        # One lexeme takes everything up to the first special token.
        pattern = regex(str(close.pop(0))) if isinstance(close[0], str) else ""
        if close:
            rest = f"{sequence(close)} {TAG_GAP} {sequence(after)}"
        else:
            pattern += r"\n?" + (regex(str(after.pop(0))) if isinstance(after[0], str) else "")
            rest = sequence(after)
        body = f"/(?s:.*){pattern}/ & ~/(?s:.*){ending}(?s:.{'*' if rest else '+'})/"
        if body not in self._raw_lexemes:
            self._raw_lexemes[body] = self._lexeme(body)
        return f"{self._raw_lexemes[body]} {rest}"
