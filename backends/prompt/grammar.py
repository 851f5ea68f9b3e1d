"""The llguidance grammar of a whole reply: any thinking, then a constrained answer or tool calls."""

import json
import re
from typing import Any, Final

from backends.prompt.constraint.gbnf_lark import gbnf_to_lark
from backends.prompt.constraint.schema import Schema
from backends.prompt.contract import Vocabulary
from backends.prompt.escape import Escaper
from backends.prompt.formats import HARMONY_FINAL, CallFormat, Tags
from backends.prompt.plan import ReplyPlan
from backends.prompt.reply.arguments import dump, types_of

# A small model that must call a tool can otherwise go on calling until the context is full.
MAX_CALLS: Final = 16
# One space after a comma or a colon and none elsewhere: the model has no whitespace to choose or to loop on,
# and all of the punctuation and keys can be appended without sampling.
_JSON_STYLE: Final = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT: Final = "/(?s:.*)/"


class SpecialTokens:
    """The tokens that llguidance matches by id and never as text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        markers = {
            text: token for text, token in vocabulary.user_tokens.items() if text[:1] + text[-1:] == "<>"
        }
        self.ids = {**markers, **vocabulary.control_tokens}
        self._finder = Escaper(self.ids)

    def split(self, text: str) -> list[str | int]:
        parts: list[str | int] = []
        position = 0
        for start, end in self._finder.find(text):
            parts += [text[position:start], self.ids[text[start:end]]]
            position = end
        return [part for part in (*parts, text[position:]) if part != ""]


def _regex(text: str) -> str:
    return re.sub(r"[^\w]", lambda char: f"\\x{{{ord(char[0]):x}}}", text)


def _without(text: str) -> str:
    return f"~/(?s:.*){_regex(text)}(?s:.*)/"


def _sequence(parts: list[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else dump(part) for part in parts)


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


class GrammarWriter:
    def __init__(self, plan: ReplyPlan, special: SpecialTokens) -> None:
        self._plan = plan
        self._special = special
        self._rules: list[str] = []
        self._others: list[dict[str, Any]] = []

    def write(self) -> str:
        plan = self._plan
        choices = [self._calls(plan.formats[0])] if plan.formats else []
        if not plan.must_call:
            final = self._literal(HARMONY_FINAL) if plan.harmony and not plan.continues else ""
            choices.append(f"{final} {self._answer()}")
        return self._grammar(f"{self._thought()} {self._rule(' | '.join(choices))}")

    def _grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._others]})

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _lexeme(self, body: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _literal(self, text: str) -> str:
        return _sequence(self._special.split(text))

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}))

    def _text_through(self, marker: str) -> str:
        """Free text and then `marker`. Text that spelt it would move the parser on before the grammar."""
        parts = self._special.split(marker)
        if all(isinstance(part, str) for part in parts):
            return self._rule(f"{ANY_TEXT} {dump(marker)}", "[lazy]")
        lead = parts.pop(0) if isinstance(parts[0], str) else ""
        text = self._lexeme(f"/(?s:.*){_regex(str(lead))}/ & {_without(marker)}")
        return f"{text} {_sequence(parts)}"

    def _thought(self) -> str:
        plan = self._plan
        if plan.thinking is None:
            return ""
        close, gap = plan.thinking.close, '"\\n"? "\\n"?'
        if plan.harmony:
            close, gap = "<|end|>", self._literal(close.removeprefix("<|end|>"))
        rest = f"{self._text_through(close)} {gap}"
        return rest if plan.thinking_open else f"({self._literal(plan.thinking.open)} {rest})?"

    def _answer(self) -> str:
        plan = self._plan
        if isinstance(plan.constraint, Schema):
            return self._json(plan.constraint.enforced)
        if plan.constraint is not None:
            lark = gbnf_to_lark(plan.constraint, self._special.ids, plan.param)
            self._others.append({"name": "gbnf", "lark_grammar": lark})
            return "@gbnf"
        if plan.harmony:
            return self._lexeme(f"{ANY_TEXT} & {_without('<|end|>')}")
        trigger = plan.formats[0].trigger
        return self._lexeme(f"{ANY_TEXT} & " + (_without(trigger) if trigger else r"~/\s*\{(?s:.*)/"))

    def _calls(self, row: CallFormat) -> str:
        plan = self._plan
        call = self._rule(" | ".join(self._call(row, name) for name in plan.callable))
        again = f"{self._literal((', ' if row.listed else row.separator) + row.mark)} {call}"
        more = f"({again}){{0,{MAX_CALLS - 1}}}" if plan.parallel and row.parallel else ""
        opening = row.open + ("[" if row.listed else "") + row.mark
        if row.trigger and not (plan.must_call or plan.harmony or plan.constraint is not None):
            rest = opening.lstrip().removeprefix(row.trigger)
            head = f"{self._text_through(row.trigger)} {self._literal(rest)}"
        else:
            head = self._literal(opening)
        return f"{head} {call} {more} {self._literal((']' if row.listed else '') + row.close)}"

    def _call(self, row: CallFormat, name: str) -> str:
        schema = self._plan.call_schemas.get(name)
        parameters = schema.enforced if schema else {}
        parameters = {"type": "object", **parameters}
        if row.after_name is None:
            head = f"{{{dump(row.name_key)}: {dump(name)}, {dump(row.arguments_key)}: "
            return f"{dump(head)} {self._json(parameters)} {self._literal('}' + row.call_close)}"
        head = self._head(row, name)
        tagged = self._tagged(row.arguments, parameters) if isinstance(row.arguments, Tags) else None
        return (
            f"{head} {self._json(parameters) if tagged is None else tagged} {self._literal(row.call_close)}"
        )

    def _head(self, row: CallFormat, name: str) -> str:
        before, has_id, after = (row.before_name + name + (row.after_name or "")).partition("{id}")
        return f"{self._literal(before)} {'/[a-zA-Z0-9]{1,9}/' if has_id else ''} {self._literal(after)}"

    def _raw_value(self, tags: Tags) -> str:
        tail = tags.close[len(tags.close.rstrip()) :]
        return f"{self._text_through(tags.close.strip())} {self._literal(tail)}"

    def _tagged(self, tags: Tags, parameters: dict[str, Any]) -> str | None:
        """Arguments in the model's own tags, or None if raw text cannot keep to the schema and JSON must."""
        if (plain := plain_object(parameters)) is None:
            return None
        properties, required, shared = plain
        items = []
        for key, schema in properties.items():
            item = self._tag(tags, key, schema, shared) if re.fullmatch(r"[\w.-]+", key) else None
            if item is None:
                return None
            items.append(item if key in required else f"({item})?")
        return " ".join(items)

    def _tag(self, tags: Tags, key: str, schema: Any, shared: dict[str, Any]) -> str | None:
        types = types_of(schema, shared)
        if not types & {"string", "any"}:
            head = self._literal(tags.open + key + (tags.json_middle or tags.middle))
            return f"{head} {self._json({**schema, **shared})} {self._literal(tags.close)}"
        head = tags.open + key + tags.middle
        if schema in ({"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}):
            return f"{self._literal(head)} {self._raw_value(tags)}"
        if types == {"string"} and schema.keys() - {"type"} == {"enum"} and schema["enum"]:
            values = schema["enum"]
            if all(isinstance(value, str) and "<" not in value for value in values):
                return f"({' | '.join(self._literal(head + value + tags.close) for value in values)})"
        return None
